# @package _global_
# The sample length of exp/chat_lora. It stands outside exp/ so that it is a default, which gives way
# to a model with fewer positions and to longer conversations.
data:
  seq_len: 2048
