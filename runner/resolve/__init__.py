"""Deciding where each setting comes from: the command, a preset, what is stored, or a default.

`stored.py` reads what a job starts from, `table.py` says what becomes of each stored key, and
`layering.py` applies that table, as a pure function.
"""
