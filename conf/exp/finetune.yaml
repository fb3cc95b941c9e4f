# @package _global_
# Fine-tunes a model from the Hugging Face hub. Set data.path to your documents, and
# model.pretrained to any other causal language model, or a T5.
model:
  pretrained: distilbert/distilgpt2
data:
  builtin_text: false
train:
  steps: 40
  global_batch: 4
optim:
  lr: 5.0e-5
  weight_decay: 0.0
schedule:
  warmup_steps: 4
eval:
  every: 20
  batches: 2
checkpoint:
  keep: 1
