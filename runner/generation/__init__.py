"""Decoding on any layout. Rank 0 decides what to do (`engine`), and all ranks do it (`ranks`)."""
