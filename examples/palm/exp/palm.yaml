# @package _global_
model:
  name: palm
  provider: palm.py:palm
  layers: 4
  hidden: 128
  heads: 4
  options:
    expansion: 4
data:
  seq_len: 64
train:
  steps: 100
