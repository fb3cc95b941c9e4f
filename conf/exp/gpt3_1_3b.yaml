# @package _global_
# GPT-3 XL on 32 GPUs, for 300 billion tokens. Set data.path.
defaults:
  - override /precision: bf16
  - _self_

model:
  layers: 24
  hidden: 2048
  heads: 16
  vocab_size: 50257
  activation: gelu_tanh
parallel:
  dp: 32
data:
  builtin_text: false
  tokenizer: openai-community/gpt2
  seq_len: 2048
train:
  samples: 146484375
  global_batch: 512
  micro_batch: 4
  compile: true
optim:
  lr: 2.0e-4
  zero: true
schedule:
  warmup_steps: 360
eval:
  every: 1000
launcher:
  needs_gpus: true
