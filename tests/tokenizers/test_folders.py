"""A Hugging Face folder means what it means to `transformers`, also after a run and an export."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import dynamic_module_utils

from runner.__main__ import main
from runner.errors import InputError
from runner.tokenizers.tokenizer import byte_tokenizer, load_saved_tokenizer, load_tokenizer
from tests.support import ROOT, refusal, tiny
from tests.support import tokenizer_folders as folders
from tests.support.corpora import hub_tokenizer
from tests.support.generation import generate, tokens_of
from tests.support.tokenizer_folders import TEMPLATE, meaning, save_chat_model, write_files

TEXTS = ["is it red", " the  cat<|eot|>yes </s> no\n", "a <new> cat<tool> it <pad>", "", "es it"]
NAMED = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
SETTINGS = "tokenizer_config.json"


def variants(size):
    """By name: the settings, and the other files beside a tokenizer.json with `size` ids."""
    listed = {
        "3": {"content": "<|eot|>", "special": True, "normalized": False, "lstrip": True},
        str(size): {"content": "<new>", "special": False, "normalized": False, "rstrip": True},
        str(size + 1): {"content": "<tool>", "special": True, "normalized": False},
    }
    flagged = {"__type": "AddedToken", "content": "<pad>", "lstrip": True, "normalized": False}
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tools", "template": "t"}]
    llama = {"tokenizer_class": "LlamaTokenizerFast"}
    return {
        "padding": ({"pad_token": "<unk>", "padding_side": "left", "model_max_length": 64}, {}),
        "added in the settings": ({"added_tokens_decoder": listed}, {}),
        "added_tokens.json": ({}, {"added_tokens.json": {"<tool>": size + 1, "<new>": size}}),
        "new special tokens": ({"pad_token": flagged, "additional_special_tokens": ["<tool>"]}, {}),
        "extra special tokens": ({"extra_special_tokens": ["<new>", "<|eot|>"]}, {}),
        "a model's own roles": ({"extra_special_tokens": {"tool_token": "<tool>"}}, {}),
        "an ordinary token as special": ({"pad_token": "t"}, {}),
        "special_tokens_map.json": ({}, {"special_tokens_map.json": {"eos_token": "<|eot|>"}}),
        "an outdated map": (
            {"added_tokens_decoder": {}},
            {"special_tokens_map.json": {"eos_token": "<|eot|>"}},
        ),
        "no first token": ({"bos_token": None}, {}),
        "flags on": ({"add_bos_token": True, "add_eos_token": True}, {}),
        "flags off": ({"add_bos_token": False, "add_eos_token": False}, {}),
        "split special tokens": ({"split_special_tokens": True}, {}),
        "template in the settings": ({"chat_template": TEMPLATE}, {}),
        "templates in the settings": ({"chat_template": named}, {}),
        "template file": ({"chat_template": "old"}, {"chat_template.jinja": TEMPLATE + "é"}),
        "template files": (
            {},
            {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tools.jinja": "t"},
        ),
        "llama": (llama | {"unk_token": "<unk>", "padding_side": "right"}, {}),
        "byte: beside a Qwen2": ({}, {"config.json": {"model_type": "qwen2"}}),
        "byte: GPT-NeoX": ({"tokenizer_class": "GPTNeoXTokenizer", "add_prefix_space": True}, {}),
        "sentencepiece: Gemma": ({"tokenizer_class": "GemmaTokenizer"}, {}),
        "sentencepiece: llama's defaults": (llama, {}),
        "sentencepiece: legacy": (llama | {"legacy": True}, {}),
        "sentencepiece: no first space": (llama | {"add_prefix_space": False}, {}),
        "byte: a first space": (
            {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": "<unk>"},
            {},
        ),
    }


CASES = [
    (style, name)
    for style in ("byte_level", "sentencepiece_style")
    for name in variants(0)
    if ":" not in name or style.startswith(name.partition(":")[0])
]


@pytest.mark.fast
@pytest.mark.parametrize(("style", "variant"), CASES)
def test_a_tokenizer_is_read_and_saved_as_transformers_reads_it(style, variant, tmp_path):
    backend = getattr(folders, style)()
    settings, others = variants(backend.get_vocab_size())[variant]
    files = {"tokenizer.json": backend.to_str(), SETTINGS: NAMED | settings, **others}
    expected = meaning(write_files(tmp_path / "source", files), TEXTS)
    load_tokenizer(tmp_path / "source").save(tmp_path / "saved")
    assert meaning(tmp_path / "saved", TEXTS) == expected
    source, saved = load_tokenizer(tmp_path / "source"), load_saved_tokenizer(tmp_path / "saved")
    assert (saved.fingerprint, saved.digest) == (source.fingerprint, source.digest)
    assert [saved.encode(text, special=True) for text in TEXTS] == expected["ids"]
    assert [ids.tolist() for ids in saved.encode_batch(TEXTS)] == expected["plain ids"]
    assert [saved.decode(ids) for ids in expected["ids"]] == expected["texts"]
    roles = [expected["vocabulary"].get(expected[f"{r}_token"]) for r in ("bos", "eos", "pad")]
    assert [saved.bos, saved.eod, saved.pad] == roles
    assert saved.vocab_size == len(expected["vocabulary"])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_so_is_a_tokenizer_of_the_hub(name, tmp_path):
    hub_tokenizer(name).save(tmp_path)
    texts = [*TEXTS, "a  12 b\n\n3 <extra_id_0> é<|im_end|> "]
    assert meaning(tmp_path, texts) == meaning(name, texts)


@pytest.mark.fast
def test_a_vocabulary_in_the_older_format_is_converted(tmp_path):
    folders.byte_level().model.save(str(tmp_path))
    write_files(tmp_path, {SETTINGS: NAMED | {"tokenizer_class": "GPT2Tokenizer"}})
    ours = load_tokenizer(tmp_path)
    assert [ours.encode(text, special=True) for text in TEXTS] == meaning(tmp_path, TEXTS)["ids"]


@pytest.mark.fast
def test_a_folders_own_code_is_never_run(tmp_path):
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    files = {"tokenizer.json": folders.byte_level().to_str(), SETTINGS: NAMED | own}
    write_files(tmp_path, files | {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    with pytest.raises(InputError, match="own code, which is never run"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_given_tokenizer_stands_in_for_one_that_needs_its_own_code(tmp_path, capfd):
    plain, own = save_chat_model(tmp_path / "plain"), tmp_path / "own"
    settings = json.loads((shutil.copytree(plain, own) / SETTINGS).read_text())
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write_files(own, {SETTINGS: settings | code})
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoTokenizer.from_pretrained(own, trust_remote_code=False)
    said = refusal(capfd, "task=generate", f"model.pretrained={own}", "generate.prompt=it")
    assert f"data.tokenizer={own}/tokenizer.json" in said

    def continued(folder, *keys):
        keys = "generate.max_tokens=4", "generate.temperature=0", *keys
        return tokens_of(generate(tmp_path, f"model.pretrained={folder}", TEXTS[:1], *keys))

    expected = continued(plain)
    assert continued(own, f"data.tokenizer={plain}") == expected
    assert continued(own, f"data.tokenizer={own}/tokenizer.json") == expected


@pytest.mark.fast
def test_an_edited_folder_is_read_again_and_a_cache_is_optional(tmp_path, monkeypatch):
    write_files(tmp_path, {"tokenizer.json": folders.byte_level().to_str(), SETTINGS: NAMED})
    assert load_tokenizer(tmp_path).eod == 2
    write_files(tmp_path, {SETTINGS: NAMED | {"eos_token": "<|eot|>"}})
    assert load_tokenizer(tmp_path).eod == 3
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / SETTINGS))  # not a folder
    assert load_tokenizer(tmp_path).eod == 3


def test_only_one_child_process_ever_imports_transformers(tmp_path, monkeypatch):
    source = save_chat_model(tmp_path / "model")
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    tuning = [f"model.pretrained={source}", "data.seq_len=8", "train.steps=2", "eval.batches=1"]
    tuning += [f"data.chat_template={source}", f"run_dir={tmp_path}/tuned"]
    script = f"""
import sys
from runner.__main__ import main

started = []
sys.addaudithook(lambda event, of: event == "subprocess.Popen" and started.append(str(of[1])))
readings = lambda: sum("auto_script" in command for command in started)
assert main({tiny(f"run_dir={tmp_path}/bytes", "train.steps=1")}) == 0 and readings() == 0
assert main({[*tuning, "train.stop_at=1"]}) == 0 and readings() == 1
assert main({tuning}) == 0 and readings() == 1
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("style", ["byte_level", "sentencepiece_style", "Qwen's own"])
def test_an_exported_qwen2_keeps_the_ids_of_any_tokenizer(style, tmp_path, monkeypatch):
    is_qwens = style == "Qwen's own"
    backend = folders.byte_level() if is_qwens else getattr(folders, style)()
    settings = NAMED | ({"tokenizer_class": "Qwen2Tokenizer"} if is_qwens else {})
    source = write_files(tmp_path / "in", {"tokenizer.json": backend.to_str(), SETTINGS: settings})
    run = tiny(
        "model=qwen2", f"data.tokenizer={source}", f"run_dir={tmp_path}/run", "train.steps=1"
    )
    assert main(run) == 0
    out = tmp_path / "out"
    assert main(["task=export", f"checkpoint.load={tmp_path}/run", f"export.out={out}"]) == 0
    texts = [*TEXTS, "cafe\u0301 12345 IT'S\n\n"]
    expected = meaning(source, texts)["ids"]
    assert meaning(out, texts)["ids"] == expected
    assert [load_tokenizer(out).encode(text, special=True) for text in texts] == expected
    assert bool(list(out.glob("*.py"))) != is_qwens
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    trusting = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    assert trusting(texts).input_ids == expected


@pytest.mark.fast
def test_a_processors_chat_template_is_kept(tmp_path):
    files = {SETTINGS: NAMED, "chat_template.json": {"chat_template": TEMPLATE}}
    write_files(tmp_path / "in", files | {"tokenizer.json": folders.byte_level().to_str()})
    load_tokenizer(tmp_path / "in").save(tmp_path / "out")
    assert meaning(tmp_path / "out", TEXTS)["chat_template"] == TEMPLATE


@pytest.mark.fast
def test_a_tokenizer_saved_by_the_release_keeps_its_ids(tmp_path):
    """The release didn't make an added token of a special token that the vocabulary had."""
    backend = folders.sentencepiece_style()
    settings = NAMED | {"pad_token": "t", "lockstep": {"format": 1, "kind": "huggingface"}}
    write_files(tmp_path, {"tokenizer.json": backend.to_str(), SETTINGS: settings})
    for saved in (load_saved_tokenizer(tmp_path), load_tokenizer(tmp_path)):
        assert saved.definition == backend.to_str()
        assert saved.encode("the cat", special=True) == backend.encode("the cat").ids


@pytest.mark.fast
def test_tokens_that_transformers_adds_to_a_byte_tokenizer_are_used(tmp_path):
    byte_tokenizer().save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_tokens(["<new>"])
    theirs.save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).encode_batch(["a<new>"])[0].tolist() == [97, 257]


@pytest.mark.fast
def test_an_end_token_is_never_chosen_among_several_or_in_silence(tmp_path, caplog):
    backend = folders.byte_level()
    write_files(tmp_path, {"tokenizer.json": backend.to_str()})
    assert load_tokenizer(tmp_path).eod == 2 and "documents end with </s>" in caplog.text
    backend.add_special_tokens(["<|endoftext|>"])
    write_files(tmp_path, {"tokenizer.json": backend.to_str()})
    with pytest.raises(InputError, match="set eos_token"):
        load_tokenizer(tmp_path)
    write_files(tmp_path, {"generation_config.json": {"eos_token_id": [3, 2]}})
    assert load_tokenizer(tmp_path).eod == 3


@pytest.mark.fast
@pytest.mark.parametrize(
    "settings",
    [{"added_tokens_decoder": []}, {"pad_token": 3}, {"pad_token": {}}, {"lockstep": 1}],
    ids=str,
)
def test_malformed_settings_are_named(settings, tmp_path):
    files = {"tokenizer.json": folders.byte_level().to_str(), SETTINGS: NAMED | settings}
    with pytest.raises(InputError, match=f"malformed in its {SETTINGS}"):
        load_tokenizer(write_files(tmp_path, files))


def model_meaning(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    ids = config.bos_token_id, config.eos_token_id, config.pad_token_id
    return meaning(folder, TEXTS), ids, transformers.GenerationConfig.from_pretrained(folder)


@pytest.mark.parametrize("pad_token", ["<unk>", "<pad>"])
def test_a_chat_model_survives_import_training_and_export(pad_token, tmp_path):
    source = save_chat_model(tmp_path / "in", pad_token=pad_token)
    write_files(tmp_path, {"a.txt": "the small cat sleeps " * 40})
    training = [f"model.pretrained={source}", f"run_dir={tmp_path}/run", "train.steps=2"]
    training += [f"data.path={tmp_path}/a.txt", "data.split=[1,0,0]", "data.seq_len=8"]
    assert main([*training, "train.stop_at=1"]) == 0
    assert main(training) == 0
    for out, arguments in {
        "direct": [f"model.pretrained={source}"],
        "release": [f"checkpoint.load={tmp_path}/run", "export.format=release"],
        "trained": [f"checkpoint.load={tmp_path}/release"],
    }.items():
        assert main(["task=export", f"export.out={tmp_path / out}", *arguments]) == 0
    expected = model_meaning(source)
    assert expected[1] == (1, [2, 3], 0) and expected[0]["chat_template"] == TEMPLATE
    assert model_meaning(tmp_path / "direct") == model_meaning(tmp_path / "trained") == expected


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_stops_at_each_end_token_where_transformers_does(file, tmp_path):
    source = save_chat_model(tmp_path / "in", pad_token="<pad>")
    prompt = transformers.AutoTokenizer.from_pretrained(source)("is it red").input_ids

    def greedy():
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        return ids[0, len(prompt) :].tolist()

    free = greedy()
    ending = json.loads((source / file).read_text()) | {"eos_token_id": [2, free[2]]}
    (source / "generation_config.json").unlink()
    write_files(source, {file: ending})
    rows = generate(tmp_path, f"model.pretrained={source}", ["is it red"], "generate.top_k=1")
    assert tokens_of(rows) == [greedy()] and rows[0]["finished"] and len(greedy()) < len(free)


def test_an_id_beyond_the_embedding_is_refused_where_it_is_used(tmp_path, capfd):
    source = f"model.pretrained={save_chat_model(tmp_path / 'in', pad_token='<pad>')}"
    assert "<pad>" in refusal(capfd, "task=generate", source, "generate.prompt=it <pad>")
    write_files(tmp_path, {"a.txt": "the small cat <pad> sleeps " * 40})
    data = f"data.path={tmp_path}/a.txt", f"run_dir={tmp_path}/run", "data.seq_len=8"
    assert "beyond model.vocab_size" in refusal(capfd, source, *data)
