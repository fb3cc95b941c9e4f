"""Converting configs and weight names to and from `transformers`. Nothing here imports torch."""
