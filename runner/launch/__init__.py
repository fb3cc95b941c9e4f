"""Starting a function on every rank of a layout. Importing this doesn't import torch."""
