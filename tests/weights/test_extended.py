"""Loaded weights under a model that has more: new parameters, and a larger vocabulary."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from runner import api
from runner.__main__ import main
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.job.build import load_model
from runner.tokenizers.tokenizer import byte_tokenizer, char_tokenizer
from tests.support import (
    ROOT,
    USER_CODE,
    assemble,
    assert_same_run,
    last_checkpoint,
    metrics,
    on_ranks,
    pieces,
    refusal,
    saved_tensors,
    theirs,
    train,
)
from tests.support.jobs import job_of

OWN = USER_CODE / "own_blocks.py"
GATED, NEW = f"model.block={OWN}:Gated", "model.new_parameters=['*.new_*']"
SHORT = ["data.seq_len=16", "train.global_batch=4", "train.steps=2", "eval.batches=1", "device=cpu"]
TABLES = "embedding.tokens.weight", "head.output.weight"
TOKENS = torch.arange(90, 122).view(2, 16)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """An untied Llama of 257 ids, as the key that names it in each format."""
    folder = tmp_path_factory.mktemp("sources")
    model = "model=llama", "model.layers=2", "model.tied=false", "optim.lr=0.02"
    train(folder / "run", *model, "train.steps=12", "eval.every=12")
    for form in ("hf", "safetensors", "release"):
        export = f"checkpoint.load={folder}/run", f"export.out={folder}/{form}"
        assert main(["task=export", f"export.format={form}", *export]) == 0
    found = {form: f"checkpoint.load={folder}/{form}" for form in ("run", "safetensors", "release")}
    return found | {"hf": f"model.pretrained={folder}/hf"}


@pytest.fixture(scope="module")
def stored(sources):
    return load_file(f"{sources['safetensors'].partition('=')[2]}/model.safetensors")


@pytest.fixture(scope="module")
def more_tokens(tmp_path_factory):
    """The byte tokenizer, to which `transformers` has added two words and a new end token."""
    byte_tokenizer().save(folder := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["the", "Café"])
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.save_pretrained(folder)
    return f"data.tokenizer={folder}"


def new_run(*overrides):
    return job_of("task=verify", "train.global_batch=4", *overrides)


def loaded_pieces(mesh, config, jobs):
    return [pieces(load_model(job, mesh, wrap_with_ddp=True)[0].shards) for job in jobs]


def first_weights(*jobs):
    ranks = on_ranks(loaded_pieces, jobs[0].config, jobs)
    return [assemble(of_job) for of_job in zip(*ranks, strict=True)]


def test_every_source_gives_the_same_additions_on_any_layout(sources, stored):
    added = GATED, NEW, "model.vocab_size=700"  # the last tp rank has no stored row
    layout = "parallel.tp=2", "parallel.dp=2", "ddp.name=fsdp"
    (found,) = first_weights(job := new_run(sources["run"], *added))
    for split in first_weights(*(new_run(key, *added, *layout) for key in sources.values())):
        torch.testing.assert_close(split, found, rtol=0, atol=0)

    scratch = assemble([pieces(get_model(job.config, Mesh(job.config.parallel)).shards)])
    assert len(found.keys() - stored.keys()) == 12
    for name, tensor in found.items():
        expected = stored.get(name, scratch[name])
        assert torch.equal(tensor[:257] if name in TABLES else tensor, expected)
    for name in TABLES:
        rows, mean = found[name][257:], stored[name].mean(0)
        assert len(rows.unique(dim=0)) == 443 and (rows - mean).abs().max() < 2e-3


@pytest.mark.parametrize("swap", [GATED, f"model.attention={OWN}:GatedAttention"])
def test_a_run_with_new_parameters_needs_the_key_only_to_start(swap, sources, tmp_path):
    start = *SHORT, sources["run"], swap, NEW
    assert main([*start, f"run_dir={tmp_path}/whole"]) == 0
    assert main([*start, f"run_dir={tmp_path}/run", "train.stop_at=1"]) == 0
    assert main([swap, f"run_dir={tmp_path}/run"]) == 0
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")
    trained = saved_tensors(last_checkpoint(tmp_path / "run"))[
        "model/blocks.1." + ("new_gain" if swap == GATED else "attention.new_gain")
    ]
    assert not (trained == trained.round()).any()

    export = "task=export", "export.format=release", f"export.out={tmp_path}/out"
    assert main([*export, swap, f"checkpoint.load={tmp_path}/run"]) == 0
    assert api.load(tmp_path / "out", [swap]).generate("a", max_tokens=2)
    (again,) = first_weights(new_run(f"checkpoint.load={tmp_path}/out", swap, NEW))
    assert any(torch.equal(tensor, trained) for tensor in again.values())  # loaded, not drawn


def test_a_gate_that_starts_closed_leaves_a_pretrained_model_as_it_is(tmp_path):
    folder = theirs.save_random("mixtral", tmp_path)
    with torch.no_grad():
        expected = theirs.load(folder)(TOKENS).logits
    found = api.load(folder, [GATED, NEW]).model(TOKENS)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", ["hf", "run", "safetensors"])
def test_without_the_key_the_error_suggests_it(form, sources, tmp_path, capfd):
    message = refusal(capfd, *SHORT, sources[form], GATED, f"run_dir={tmp_path}")
    assert "blocks.0.new_gain" in message and "model.new_parameters=[blocks.*.new_" in message
    suggested = message.strip().split("'")[-2]
    assert main([*SHORT, sources[form], GATED, suggested, f"run_dir={tmp_path}"]) == 0


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([GATED, "model.new_parameters=[blocks.*.new_gian]"], "did you mean blocks.*.new_gain"),
        ([GATED, "model.new_parameters=[*.new_gain]"], "add blocks.*.new_strength"),
        ([GATED, "model.lora.rank=2"], "set 'model.new_parameters=["),
        ([f"model.mlp={ROOT}/examples/palm/palm.py:SquaredReluMlp"], "its blocks.0.mlp."),
        (["model.vocab_size=256"], "has model.vocab_size=257"),
        (["model.vocab_size=300", "task=eval"], "has model.vocab_size=257"),
    ],
)
def test_what_does_not_fit_is_refused(overrides, said, sources, tmp_path, capfd):
    assert said in refusal(capfd, *SHORT, sources["run"], *overrides, f"run_dir={tmp_path}")


def test_a_stored_tensor_without_a_place_stays_an_error(sources, stored, tmp_path, capfd):
    folder = shutil.copytree(sources["safetensors"].partition("=")[2], tmp_path / "copy")
    save_file(stored | {"blocks.0.new_old": torch.zeros(1)}, folder / "model.safetensors")
    command = *SHORT, f"checkpoint.load={folder}", GATED, NEW, f"run_dir={tmp_path}/run"
    assert "its blocks.0.new_old is (1,), but the model's is missing" in refusal(capfd, *command)


@pytest.mark.parametrize(("form", "named"), [("hf", []), ("run", ["model.new_parameters=[*]"])])
def test_added_tokens_grow_a_run_that_resumes_and_exports(
    form, named, sources, more_tokens, tmp_path
):
    start = *SHORT, sources[form], more_tokens, *named, "optim.lr=1e-9"
    assert main([*start, f"run_dir={tmp_path}/whole"]) == 0
    assert main([*start, f"run_dir={tmp_path}/run", "train.stop_at=1"]) == 0
    assert main([*(() if named else start), f"run_dir={tmp_path}/run"]) == 0
    assert_same_run(metrics(tmp_path / "run"), metrics(tmp_path / "whole"), tolerance=0)
    assert (
        main(["task=export", f"checkpoint.load={tmp_path}/run", f"export.out={tmp_path}/hf"]) == 0
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer.encode("a the") == [97, 32, 257] and tokenizer.eos_token_id == 259
    grown, old = theirs.load(tmp_path / "hf"), theirs.load(sources["hf"].partition("=")[2])
    assert grown.config.vocab_size == 260 and 259 in torch.tensor(
        grown.generation_config.eos_token_id
    )
    with torch.no_grad():
        after, before = (model(TOKENS, labels=TOKENS).loss for model in (grown, old))
    assert 0 < after - before < 3 / 257


def test_under_lora_the_additions_train_and_are_saved(
    sources, stored, more_tokens, tmp_path, capfd
):
    globs = "model.new_parameters=[*.new_*,*.gate.weight]"  # the MLP's gate is stored, and frozen
    lora = "model.lora.rank=2", "model.lora.targets=[*.query]"
    start, run = (*SHORT, sources["hf"], GATED, globs, more_tokens, *lora), tmp_path / "run"
    assert main([*start, f"run_dir={tmp_path}/whole"]) == 0
    assert main([*start, f"run_dir={run}", "train.stop_at=1"]) == 0
    assert main([*start, f"run_dir={run}"]) == 0
    assert metrics(run) == metrics(tmp_path / "whole")
    saved = saved_tensors(last_checkpoint(run))
    assert saved["model/blocks.1.new_gain"].all() and "model/blocks.1.mlp.gate.weight" not in saved
    assert saved["model/embedding.tokens.lora_tokens"].shape == (3, 32)

    load = GATED, f"checkpoint.load={run}"
    assert main(["task=export", "export.format=safetensors", *load, f"export.out={run}/out"]) == 0
    merged = load_file(run / "out/model.safetensors")
    assert torch.equal(merged["blocks.1.new_gain"], saved["model/blocks.1.new_gain"])
    assert torch.equal(merged[TABLES[1]][:257], stored[TABLES[1]])
    adapted, plain = (api.load(path, [GATED]).model(TOKENS + 138) for path in (run, run / "out"))
    torch.testing.assert_close(adapted, plain, rtol=1e-4, atol=1e-5)
    again = *SHORT, *load, "model.vocab_size=300", f"run_dir={tmp_path}/again"
    assert "can't grow to 300 under them" in refusal(capfd, *again)


def test_other_tokenizers_stay_refused(sources, more_tokens, tmp_path, capfd):
    char_tokenizer(map(chr, range(300))).save(tmp_path / "other")
    start = *SHORT, sources["hf"], f"run_dir={tmp_path}/run"
    assert "gives other ids" in refusal(capfd, *start, f"data.tokenizer={tmp_path}/other")
    assert "needs 260 ids" in refusal(capfd, *start, more_tokens, "model.vocab_size=258")
    resume = sources["run"].replace("checkpoint.load", "run_dir")
    assert "start a new run_dir" in refusal(capfd, resume, more_tokens, "train.steps=13")
    t5 = f"model.pretrained={theirs.save_random('t5', tmp_path / 't5')}"
    assert "another meaning" in refusal(capfd, *SHORT, t5, more_tokens, f"run_dir={tmp_path}/run")
