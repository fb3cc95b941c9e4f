"""The engine behind HTTP. Only `server` needs the `serve` extra."""
