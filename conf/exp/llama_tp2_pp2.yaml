# @package _global_
# A small Llama with grouped-query attention, trained like gpt_tp2_pp2.
defaults:
  - gpt_tp2_pp2
  - override /model: llama
  - _self_

model:
  kv_heads: 2
