"""What happens around each training step. Each callback declares its `Order` (`train/loop.py`)."""
