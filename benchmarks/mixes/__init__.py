"""Random mixes of features, each trained on one layout, resumed on another, and compared with one
process. `features.py` has the table that every feature joins."""
