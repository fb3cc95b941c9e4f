"""A model cut into stages, and the schedule by which micro-batches pass through them."""
