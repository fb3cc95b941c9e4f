# @package _global_
# A small model learns from rewards alone, starting from random weights, to name the most frequent
# of eight letters and then to stop. valid/reward is its accuracy on prompts that it never trains on.
defaults:
  - override /model: llama
  - override /objective: grpo
  - _self_

model:
  layers: 2
  hidden: 64
  heads: 4
objective:
  group_size: 16
data:
  tokenizer: char
  seq_len: 16
  split: [19, 1, 0]
generate:
  max_tokens: 3
  batch_size: 256
train:
  steps: 300
  global_batch: 256
  micro_batch: 64
optim:
  lr: 1.0e-3
  weight_decay: 0.0
schedule:
  warmup_steps: 10
eval:
  every: 50
  batches: null
