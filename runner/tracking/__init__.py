"""What a run records and shows: metrics, logs, the progress bar and wandb."""
