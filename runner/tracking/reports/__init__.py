"""Reading runs afterwards: status tables, the HTML report and the wandb workspace."""
