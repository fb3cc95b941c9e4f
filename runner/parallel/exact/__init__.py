"""`train.exact`: arithmetic whose bits don't depend on the layout. `docs/exact.md` has its rules."""
