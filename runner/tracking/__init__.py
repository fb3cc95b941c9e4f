"""What a run records: metrics, logs, wandb and TensorBoard, job records, and reports of them."""
