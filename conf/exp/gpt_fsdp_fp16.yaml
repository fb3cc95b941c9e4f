# @package _global_
# The least memory a rank: FSDP and recomputation, in fp16, clipped by the largest gradient.
defaults:
  - gpt_tp2_pp2
  - override /ddp: fsdp
  - override /precision: fp16
  - _self_

parallel:
  tp: 1
  pp: 1
  dp: 2
train:
  recompute: true
clip:
  norm_type: inf
  max_norm: 0.1
