"""One module for each kind of weight source. Importing one must not import torch."""
