"""The engine behind HTTP. The protocols are plain data; only `app` needs the `serve` extra."""
