"""What a model is trained or scored on. Each objective is one file."""
