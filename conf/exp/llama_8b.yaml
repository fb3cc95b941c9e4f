# @package _global_
# Llama 3.1 8B from scratch on 64 GPUs, for 160 billion tokens. Set data.path. The tokenizer is
# gated on the hub, so accept its licence there and run `hf auth login`.
defaults:
  - override /model: llama
  - override /precision: bf16
  - _self_

model:
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn_hidden: 14336
  vocab_size: 128256
  max_positions: 131072
  rope:
    theta: 500000
    factor: 8
parallel:
  tp: 2
  dp: 32
  sequence_parallel: true
data:
  builtin_text: false
  tokenizer: meta-llama/Llama-3.1-8B
  seq_len: 8192
train:
  steps: 38000
  global_batch: 512
  micro_batch: 1
  compile: true
optim:
  lr: 3.0e-4
  zero: true
schedule:
  warmup_steps: 2000
eval:
  every: 1000
launcher:
  needs_gpus: true
