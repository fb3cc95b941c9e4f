"""One module for each model family. Each defines `FAMILY`, and doesn't import torch until it builds."""
