"""Tokenizers and chat templates. Nothing here imports torch.

repository                the files of a Hugging Face folder or hub id
files, auto_script        from those to the two files that a checkpoint keeps
tokenizer                 text to ids and back, with the model's `generation_config`
messages, chat_dialect    a conversation in one checked form, and then in its template's
chat_template             from that to a prompt
chat_encoder              from that to training records
"""
