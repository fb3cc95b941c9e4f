"""Noticing the entries of `model.options` or `optim.options` that a user's code never reads."""

from collections.abc import Iterator, Mapping
from typing import Any


class WatchedOptions(dict[str, Any]):
    """A real dict, so that a config that holds it can still be serialized."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.unread = set(options)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:  # with this, `**options` goes through `__getitem__`
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.unread.discard(name)
        return super().pop(name, *default)

    def items(self) -> Any:
        self.unread.clear()
        return super().items()

    def values(self) -> Any:
        self.unread.clear()
        return super().values()
