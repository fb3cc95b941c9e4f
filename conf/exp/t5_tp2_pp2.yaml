# @package _global_
# A small T5 that learns to fill in hidden spans, with a stage each for its encoder and decoder.
defaults:
  - gpt_tp2_pp2
  - override /model: t5
  - _self_

model:
  layers: 3
parallel:
  split_rank: 1
