"""PyTorch's real CUDA build without a GPU. README.md says what that can and can't show."""
