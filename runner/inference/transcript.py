"""Incremental detokenization: turning tokens into text as they are generated."""

from collections.abc import Sequence

from runner.inference.codec import Codec

INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to, until the rest is there


class Transcript:
    """Holds back partial characters, and text that may turn out to be part of a stop string."""

    def __init__(self, codec: Codec, before: Sequence[int], stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._codec, self._stop = codec, stop
        # A token's text depends on those before it, so it is decoded after `_context`.
        self._context, self._pending = list(before), list[int]()
        self._settled = ""  # the text of all but the `_pending` tokens
        self._returned = 0
        self._closed = False

    def add(self, token: int) -> None:
        self._pending.append(token)
        tail = self._pending_text()
        self._set_tail(tail.rstrip(INCOMPLETE))
        if tail and not tail.endswith(INCOMPLETE):
            self._context, self._pending, self._settled = self._pending, [], self._settled + tail

    def close(self) -> None:
        """Release what was held back, as no more tokens will come."""
        if not self.stopped:
            self._set_tail(self._pending_text())
        self._closed = True

    def take(self) -> str:
        """The text that became final since the last call."""
        end = len(self.text) - (0 if self._closed else self._partial_stop_length())
        piece, self._returned = self.text[self._returned : end], end
        return piece

    def _pending_text(self) -> str:
        context = self._codec.decode(self._context)
        both = self._codec.decode(self._context + self._pending)
        return both[len(context) :]

    def _set_tail(self, tail: str) -> None:
        text = self._settled + tail
        found = [at for stop in self._stop if (at := text.find(stop, self._returned)) >= 0]
        self.text, self.stopped = text[: min(found, default=None)], bool(found)

    def _partial_stop_length(self) -> int:
        """How many characters at the end may turn out to be part of a stop string."""
        for start in range(self._returned, len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self._stop):
                return len(self.text) - start
        return 0
