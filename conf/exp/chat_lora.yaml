# @package _global_
# Fine-tunes an instruct model on conversations, with LoRA. Set data.path to your conversations, and
# model.pretrained to any other chat model. On a GPU, raise the batch.
defaults:
  - /chat_length
  - _self_

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 8
    alpha: 16
data:
  builtin_text: false
  packing: records
train:
  epochs: 1
  global_batch: 2
  micro_batch: 1
  recompute: true  # false is faster, where the memory suffices
optim:
  lr: 3.0e-4
  weight_decay: 0.0
schedule:
  warmup_steps: 4
eval:
  every: 50
  batches: 2
checkpoint:
  every: 100
