"""What helps to choose a layout and to trust it: `task=plan` and `task=verify`."""
