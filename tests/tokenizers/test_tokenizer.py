import json
import pickle

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors, trainers

from runner.data.preprocessing import documents
from runner.data.preprocessing.builtin import builtin_documents
from runner.errors import InputError
from runner.tokenizers.tokenizer import (
    byte_tokenizer,
    char_tokenizer,
    load_saved_tokenizer,
    load_tokenizer,
)
from tests.support.corpora import hub_tokenizer, json_lines, tokens_of, write

pytestmark = pytest.mark.usefixtures("cache")

TEXT = "Héllo  wor<|endoftext|>ld,\n\tit's 世界 🙂"
ON_THE_HUB = ["openai-community/gpt2", "google-t5/t5-small"]
KINDS = ["byte", "char", "local", *(pytest.param(n, marks=pytest.mark.hub) for n in ON_THE_HUB)]


@pytest.fixture(scope="module")
def local_folder(tmp_path_factory):
    """Built like Llama 2's: a space before each text, bytes for the unknown, and a first token."""
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    words = " ".join(builtin_documents()[:20]).split()
    backend.train_from_iterator(words, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    definition = json.loads(backend.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    first = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    backend.enable_truncation(8)
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    names = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    write(folder / "tokenizer_config.json", json.dumps(names))
    return folder


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, local_folder):
    own = {"byte": byte_tokenizer(), "char": char_tokenizer(TEXT[:-2])}
    own["local"] = load_tokenizer(local_folder)
    return own.get(request.param) or hub_tokenizer(request.param)


@pytest.mark.fast
def test_transformers_gets_the_same_ids_from_the_saved_files(tokenizer, tmp_path):
    from transformers import AutoTokenizer

    tokenizer.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXT).input_ids == tokenizer.encode(TEXT, special=True)
    plain = theirs(TEXT, add_special_tokens=False).input_ids
    assert plain == tokenizer.encode(TEXT) == tokenizer.encode_batch([TEXT])[0].tolist()
    assert (theirs.eos_token_id, theirs.bos_token_id) == (tokenizer.eod, tokenizer.bos)


@pytest.mark.fast
def test_saving_and_pickling_change_nothing(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    copy = pickle.loads(pickle.dumps(load_saved_tokenizer(tmp_path)))
    assert copy.encode(TEXT) == tokenizer.encode(TEXT)
    for name in ("kind", "vocab_size", "eod", "fingerprint", "digest"):
        assert getattr(copy, name) == getattr(tokenizer, name)


@pytest.mark.fast
def test_a_text_read_in_chunks_gets_the_ids_of_the_whole(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_CHARACTERS", 256)
    text = "\n".join(builtin_documents()[:12]).strip() + "\n" + "世界，你好。" * 100 + "\n"  # noqa: RUF001
    expected = tokenizer.encode(text, special=True)  # T5's adds the end token itself
    expected += [] if expected[-1] == tokenizer.eod else [tokenizer.eod]
    assert tokens_of(write(tmp_path / "a.txt", text), tokenizer) == expected
    assert tokens_of(write(tmp_path / "a.jsonl", json_lines([text])), tokenizer) == expected


@pytest.mark.fast
def test_a_completion_continues_its_prompt_without_an_added_space(local_folder, tmp_path):
    tokenizer = load_tokenizer(local_folder)
    path = write(tmp_path / "a.jsonl", json_lines([{"prompt": "one:\n", "completion": "the end"}]))
    assert tokenizer.decode(tokens_of(path, tokenizer)) == "one:\nthe end"


@pytest.mark.fast
def test_bytes_are_their_own_ids():
    tokenizer = byte_tokenizer()
    assert tokenizer.encode(TEXT) == list(TEXT.encode())
    assert tokenizer.decode([104, 256, 105, 257, 10**6, -100]) == "hi"
    assert tokenizer.byte_lengths().tolist() == [1] * 256 + [0]


@pytest.mark.fast
def test_an_unknown_character_becomes_the_replacement_character():
    tokenizer = char_tokenizer("banana")
    assert tokenizer.encode("nab?") == [2, 0, 1, 3]
    assert tokenizer.decode([2, 0, 1, 3, tokenizer.eod]) == "nab\ufffd"
    assert tokenizer.fingerprint != char_tokenizer("bandana").fingerprint


@pytest.mark.fast
def test_a_folders_truncation_is_ignored_and_its_first_token_is_added_on_request(local_folder):
    tokenizer = load_tokenizer(local_folder)
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert tokenizer.encode(TEXT, special=True) == [tokenizer.token_id("<s>"), *ids]
    assert tokenizer.byte_lengths()[ids].sum() == len(f" {TEXT}".encode())


@pytest.mark.hub
def test_gpt2s_tokens_spell_their_text():
    tokenizer = hub_tokenizer("openai-community/gpt2")
    assert (tokenizer.vocab_size, tokenizer.eod) == (50257, 50256)
    assert [tokenizer.token_text(i) for i in (15496, 995, 50256)] == [
        "Hello",
        " world",
        "<|endoftext|>",
    ]
    assert tokenizer.byte_lengths()[tokenizer.encode("é 世界\n")].sum() == 10


@pytest.mark.fast
def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"data\.tokenizer=.*no such folder"):
        load_tokenizer(tmp_path / "missing")
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path)
    write(tmp_path / "tokenizer.json", "{")
    with pytest.raises(InputError, match="is not a tokenizer"):
        load_tokenizer(tmp_path)
    write(tmp_path / "tokenizer.json", tokenizers.Tokenizer(models.BPE({"a": 0}, [])).to_str())
    with pytest.raises(InputError, match="set eos_token"):
        load_tokenizer(tmp_path)
    byte_tokenizer().save(tmp_path)
    write(tmp_path / "tokenizer_config.json", '{"lockstep": {"format": 2}}')
    with pytest.raises(InputError, match="format 2; upgrade"):
        load_tokenizer(tmp_path)
