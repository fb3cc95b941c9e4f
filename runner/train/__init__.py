"""Training: the loop, the step, the objectives, the callbacks, and the state that they save."""
