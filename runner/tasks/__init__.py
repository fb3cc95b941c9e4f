"""One module for each task. Each has `problems(request)` and `main(request)`; see `catalog`."""
