"""The parallel layers that models are made of, and the micro-batch that they are called with."""
