"""The typed schema and its validation. Nothing here imports torch."""
