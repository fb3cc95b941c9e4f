"""Ranks and what they hold: the mesh, the placement table and the data-parallel buckets."""
