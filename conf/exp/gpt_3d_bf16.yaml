# @package _global_
# Every kind of parallelism at once on eight local processes, in bf16, with ZeRO and an EMA.
defaults:
  - gpt_tp2_pp2
  - override /ddp: local
  - override /precision: bf16
  - _self_

parallel:
  dp: 2
  virtual_stages: 2
  sequence_parallel: true
optim:
  zero: true
ema:
  decay: 0.95
