# @package _global_
model:
  name: dit
  provider: diffusion.py:dit
  objective: diffusion.py:squared_error
  layers: 4
  hidden: 64
  heads: 4
data:
  provider: diffusion.py:discs
  seq_len: 16  # patches in an image
train:
  steps: 600
  global_batch: 32
optim:
  lr: 3e-3
ema:
  decay: 0.99
