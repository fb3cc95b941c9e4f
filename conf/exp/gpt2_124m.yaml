# @package _global_
# GPT-2 small on 8 GPUs, for 10 billion tokens. Set data.path.
defaults:
  - override /precision: bf16
  - _self_

model:
  layers: 12
  hidden: 768
  heads: 12
  vocab_size: 50257
  activation: gelu_tanh
parallel:
  dp: 8
data:
  builtin_text: false
  tokenizer: openai-community/gpt2
  seq_len: 1024
train:
  steps: 19000
  global_batch: 512
  compile: true
optim:
  lr: 6.0e-4
schedule:
  warmup_steps: 700
eval:
  every: 500
launcher:
  needs_gpus: true
