"""The mesh, placements, sharded layers, the pipeline and data parallelism."""
