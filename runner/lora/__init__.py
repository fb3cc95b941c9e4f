"""LoRA: a model transform that adds adapters, their frozen base, and PEFT's files."""
