"""What a task needs before it runs a model: the weights' source, the data and a built trainer."""
