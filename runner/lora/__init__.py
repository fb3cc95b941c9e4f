"""LoRA. `layers` adds the adapters, `sources` finds them and their base, and `weights` reads both.

`peft_folder` and `peft_tensors` read and write PEFT's files, the first without torch.
"""
