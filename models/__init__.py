"""Architectures. A provider takes the model's config and the mesh, and returns its named layers."""
