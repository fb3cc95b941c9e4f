"""From text to tokens, samples and batches. Nothing here imports torch."""
