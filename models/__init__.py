"""The models: their parts, the families that combine them, and their names in `transformers`.

A family's provider takes the `ModelConfig` and the mesh, and returns the layers in order, by name.
"""
