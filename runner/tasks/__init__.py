"""One module for each `task=`, which declares it as `TASK` and imports torch only to run it."""
