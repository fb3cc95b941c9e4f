"""`train.exact`: a `Numerics` whose bits don't depend on the layout. Start at `numerics.py`."""
