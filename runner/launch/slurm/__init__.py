"""Batch scripts, the code snapshot that a job runs, and the process that supervises its ranks."""
