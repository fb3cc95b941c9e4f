# @package _global_
# A small Llama with four experts in each layer, two on each of two local processes.
defaults:
  - gpt_tp2_pp2
  - override /model: llama
  - _self_

model:
  ffn_hidden: 192
  moe:
    experts: 4
    top_k: 2
parallel:
  tp: 1
  pp: 1
  dp: 2
  ep: 2
