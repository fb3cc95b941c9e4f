"""The typed schema and its validation. Nothing here imports torch.

schema.py       `Config`, whose sections are declared in the files named after them
section.py      `key(...)`, and what a key can declare
keys.py         reading and changing a config by dotted keys
request.py      a `Config`, and who set each of its keys
rules.py        checks between keys; unused.py finds keys without effect
migrations.py   upgrading what earlier releases stored
sharing.py      what of a config may leave the run's folder
"""
