"""Decoding on any layout. Rank 0 schedules, and all ranks run the model.

what to generate    prompts, prompter, modes, chat, serving/
one sequence        options, completion, codec, encoder_decoder
the scheduler       engine, which sends `steps` to
every rank          ranks, cache, sampling; only these import torch
"""
