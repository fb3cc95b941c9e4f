"""The records that a job leaves in its run's folder, and the job states that follow from them."""
