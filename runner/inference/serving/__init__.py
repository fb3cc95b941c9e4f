"""The engine behind HTTP. Only `app` and `server` need the `serve` extra."""
