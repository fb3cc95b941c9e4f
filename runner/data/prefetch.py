"""Making the next batch while the current one is in use."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """`items`, made one ahead. Each has a thread of its own, so none is left waiting at the end."""

    def make(future: Future[T | None]) -> None:
        try:
            future.set_result(next(items, None))
        except BaseException as error:  # raised where its item is asked for
            future.set_exception(error)

    item = next(items, None)
    while item is not None:
        following: Future[T | None] = Future()
        threading.Thread(target=make, args=(following,), name="prefetch", daemon=True).start()
        yield item
        item = following.result()
