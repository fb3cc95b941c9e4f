"""LoRA. `layers` adds the adapters, `sources` and `base` find their weights, `weights` reads those.

`peft_folder` and `peft_tensors` read and write PEFT's files, the first without torch.
"""
