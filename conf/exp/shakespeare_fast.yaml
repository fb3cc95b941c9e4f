# @package _global_
# A quick way to the loss of shakespeare_char, on the same data: a small Llama with QK-norm, trained
# by Muon. Give it a text: data.path=tinyshakespeare.txt
defaults:
  - override /model: llama
  - _self_

model:
  layers: 2
  hidden: 96
  heads: 3
  ffn_hidden: 256
  qk_norm: true
  dropout: 0.0
data:
  builtin_text: false
  tokenizer: char
  seq_len: 64
  split: [90, 10, 0]
train:
  steps: 200
  global_batch: 24
optim:
  name: muon
  lr: 1.5e-2
  weight_decay: 0.1
  muon:
    momentum: 0.85
schedule:
  name: wsd
  warmup_steps: 5
  decay_share: 0.6
  min_lr: 0.0
eval:
  every: 200
  batches: null
