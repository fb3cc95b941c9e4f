"""Deciding where each setting comes from: the command, a preset, what is stored, or a default.

`stored.py` reads what a job starts from, and `layering.py` merges that into the request, as a pure
function. The result is still a `Request`, whose `inherited` names the keys that were taken.
`sources.py` says which weights those are, and `teacher.py` resolves a second model likewise.
"""
