"""What happens around each training step. `job/train.py` lists these in the order they run."""
