"""Writing and submitting batch scripts, and the process that supervises a job's ranks."""
