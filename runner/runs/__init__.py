"""The records that each job leaves in its run's folder, and the job states that follow from them."""
