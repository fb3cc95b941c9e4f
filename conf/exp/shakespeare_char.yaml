# @package _global_
# nanoGPT's published CPU recipe for characters. Give it a text: data.path=tinyshakespeare.txt
model:
  layers: 4
  hidden: 128
  heads: 4
  dropout: 0.0
data:
  builtin_text: false
  tokenizer: char
  seq_len: 64
  split: [90, 10, 0]
train:
  steps: 2000
  global_batch: 12
optim:
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  name: cosine
  warmup_steps: 100
  min_lr: 1.0e-4
eval:
  every: 500
  batches: null
