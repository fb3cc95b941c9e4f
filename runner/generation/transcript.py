"""The text of tokens that arrive one at a time."""

from collections.abc import Sequence

from runner.generation.codec import Codec

BROKEN = "\ufffd"  # what the first bytes of a character decode to, until the rest is there


class Transcript:
    """Gives out text only once it can't change: whole characters that begin no stop string."""

    def __init__(self, codec: Codec, before: Sequence[int], stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._codec, self._stop = codec, stop
        # A token's text depends on those before it, so each is decoded after some others.
        self._lead_in, self._open = list(before), list[int]()
        self._settled = ""  # the text of all but the `_open` tokens
        self._given = 0
        self._closed = False

    def add(self, token: int) -> None:
        self._open.append(token)
        tail = self._open_text()
        self._show(tail.rstrip(BROKEN))
        if tail and not tail.endswith(BROKEN):
            self._lead_in, self._open, self._settled = self._open, [], self._settled + tail

    def close(self) -> None:
        """No more is coming, so what was held back is text after all."""
        if not self.stopped:
            self._show(self._open_text())
        self._closed = True

    def take(self) -> str:
        """The text that became certain since the last call."""
        end = len(self.text) - (0 if self._closed else self._begun_stop())
        piece, self._given = self.text[self._given : end], end
        return piece

    def _open_text(self) -> str:
        lead_in = self._codec.decode(self._lead_in)
        both = self._codec.decode(self._lead_in + self._open)
        return both[len(lead_in) :]

    def _show(self, tail: str) -> None:
        text = self._settled + tail
        found = [at for stop in self._stop if (at := text.find(stop, self._given)) >= 0]
        self.text, self.stopped = text[: min(found, default=None)], bool(found)

    def _begun_stop(self) -> int:
        """How many characters at the end may turn out to be part of a stop string."""
        for start in range(self._given, len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self._stop):
                return len(self.text) - start
        return 0
