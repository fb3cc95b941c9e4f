"""Reading the weights of a checkpoint that Megatron-LM wrote, without Megatron."""
