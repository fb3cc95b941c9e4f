"""Decoding on any layout. Rank 0 schedules (`engine`), and all ranks run the model (`ranks`)."""
