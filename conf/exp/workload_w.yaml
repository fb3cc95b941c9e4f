# @package _global_
# The model and batch on which docs/performance.md measures speed.
model:
  layers: 4
  hidden: 256
  heads: 4
  vocab_size: 8192
data:
  seq_len: 256
  split: [1, 0, 0]
train:
  steps: 10
  global_batch: 16
schedule:
  name: constant
