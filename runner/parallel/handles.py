"""Passing Python objects to custom operators, which take only tensors and numbers."""

import weakref
from typing import Any

_objects: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def handle_of(target: object) -> int:
    """A number from which `resolve` finds `target`, for as long as that lives."""
    _objects[id(target)] = target
    return id(target)


def resolve(handle: int) -> Any:
    return _objects[handle]
