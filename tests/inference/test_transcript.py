import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from runner.inference.codec import Codec, Transcript
from runner.tokenizers.tokenizer import Tokenizer, byte_tokenizer

pytestmark = pytest.mark.fast

BYTES = byte_tokenizer()
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def streamed(tokenizer, before, tokens, stop=()):
    transcript, pieces = Transcript(Codec(tokenizer, 99), before, stop), []
    for token in tokens:
        transcript.add(token)
        pieces.append(transcript.take())
        if transcript.stopped:
            break
    transcript.close()
    pieces.append(transcript.take())
    assert "".join(pieces) == transcript.text
    return pieces


@quick
@given(st.text("abé世🙂\n", max_size=12), st.text("abé🙂\n", min_size=1, max_size=3))
def test_pieces_are_whole_characters_and_end_before_the_stop_string(text, stop):
    assert "".join(streamed(BYTES, [65], text.encode(), [stop])) == text.partition(stop)[0]


@quick
@given(st.binary(max_size=12))
def test_bytes_that_are_not_text_decode_as_they_would_at_once(data):
    assert "".join(streamed(BYTES, [65], data)) == data.decode(errors="replace")


def test_text_is_held_back_no_longer_than_needed():
    assert streamed(BYTES, [], "aéxb".encode(), ["xy"]) == ["a", "", "é", "", "xb", ""]


@pytest.mark.parametrize(("before", "expected"), [([1], " aéé a"), ([], "aéé a")])
def test_sentencepiece_keeps_its_spaces_and_its_bytes(before, expected):
    backend = tokenizers.Tokenizer(models.BPE({"</s>": 0, "▁a": 1, "<0xC3>": 2, "<0xA9>": 3}, []))
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer = Tokenizer(backend.to_str(), {"eos_token": "</s>"})
    assert "".join(streamed(tokenizer, before, [1, 2, 3, 2, 3, 1])) == expected
