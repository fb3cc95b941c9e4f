"""One module for each kind of `WeightSource`. Importing one must not import torch.

A module that assigns its class to `SOURCE` is asked whether it can read `checkpoint.load=PATH`.
"""
