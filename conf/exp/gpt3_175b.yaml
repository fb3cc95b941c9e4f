# @package _global_
# GPT-3 on 1,024 GPUs, for 300 billion tokens. Set data.path.
defaults:
  - override /precision: bf16
  - _self_

model:
  layers: 96
  hidden: 12288
  heads: 96
  vocab_size: 50257
  activation: gelu_tanh
  init_std: 0.006
parallel:
  tp: 8
  pp: 16
  dp: 8
  virtual_stages: 2
  sequence_parallel: true
data:
  builtin_text: false
  tokenizer: openai-community/gpt2
  seq_len: 2048
train:
  samples: 146484375
  global_batch: 1536
  micro_batch: 1
  rampup: [128, 128, 5859375]
  recompute: true
  compile: true
optim:
  lr: 6.0e-5
  zero: true
schedule:
  warmup_steps: 1400
eval:
  every: 1000
launcher:
  needs_gpus: true
