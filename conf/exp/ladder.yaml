# @package _global_
# One rung of a scaling ladder: every size follows from vars.width, a multiple of 16. Sweep it:
#   python -m runner -m +exp=ladder vars.width=16,32,48,64
defaults:
  - override /model: llama
vars:
  width: 32
model:
  hidden: ${vars.width}
  heads: ${calc:vars.width / 16}
  layers: ${calc:'max(2, vars.width // 32)'}
  ffn_hidden: ${calc:'16 * round(8 / 3 * vars.width / 16)'}
data:
  seq_len: 64
train:
  tokens_per_parameter: 20
  global_batch: 32
optim:
  lr: ${calc:'0.01 * sqrt(32 / vars.width)'}
schedule:
  name: wsd
  warmup_steps: ${vars.width}
  min_lr: 0
eval:
  every: 100
