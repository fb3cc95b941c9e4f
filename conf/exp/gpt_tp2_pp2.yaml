# @package _global_
# A small GPT on four local processes, trained on the built-in text. It takes about a minute.
model:
  layers: 4
  hidden: 128
  heads: 4
parallel:
  tp: 2
  pp: 2
data:
  seq_len: 64
train:
  steps: 200
  global_batch: 24
optim:
  lr: 2.0e-3
schedule:
  warmup_steps: 10
eval:
  every: 50
  batches: 4
checkpoint:
  every: 100
generate:
  during_training: ["def "]
  max_tokens: 56
  temperature: 0.7
