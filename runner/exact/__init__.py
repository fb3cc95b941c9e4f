"""`train.exact`: arithmetic whose bits don't depend on the layout. See `docs/exact.md`."""
