"""From a user's files to token ids in Megatron's indexed format. `corpus` is the entry point.

input_files    a path of the config -> its files, by split
corpus_files   a run's files, with their digests, and less those that are held out
decoding       bytes -> text
formats        a file -> its format, and its records
fields         a record -> its text, its prompt and completion, or its conversation
documents      a file -> chunks of text
tokenizing     chunks -> an indexed data set, which `cache` keeps
"""
