"""Checkpoints that megatron-core wrote give its logits, also when rewritten as older versions."""

import io
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from runner.__main__ import main
from runner.distributed.mesh import Mesh
from runner.job.build import start_model
from tests.support import ROOT, USER_CODE, metrics
from tests.support.jobs import job_of
from tests.support.megatron import assert_gives_logits_of, edited, logits, renamed
from tests.support.megatron_oracle import CASES, TOKENS, VOCABULARY

FORMATS = ("torch", "torch_dist")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_it_gives_megatrons_logits(written, case, form):
    found = logits(written / case / form)
    assert found.shape[-1] == VOCABULARY
    assert_gives_logits_of(written / case, found)


@pytest.mark.parametrize(
    ("case", "form", "layout"),
    [
        ("llama", "torch", ["parallel.tp=4"]),
        ("options", "torch_dist", ["parallel.tp=2", "parallel.pp=2"]),
    ],
)
def test_it_loads_on_another_layout(written, case, form, layout):
    assert_gives_logits_of(written / case, logits(written / case / form / "iter_0000100", *layout))


def test_it_takes_new_parameters_and_a_larger_vocabulary(written):
    source = f"checkpoint.load={written}/llama/torch_dist", "data.tokenizer=byte", "task=verify"
    block = f"model.block={USER_CODE}/own_blocks.py:Gated", "model.new_parameters=['*.new_*']"
    jobs = job_of(*source), job_of(*source, *block, "model.vocab_size=900")
    before, after = (dict(start_model(j, Mesh(j.config.parallel)).named_parameters()) for j in jobs)
    assert all(torch.equal(after[name][: len(old)], old) for name, old in before.items())
    assert len(after["embedding.tokens.weight"]) == 900 and after["blocks.3.new_linear.bias"].all()


@pytest.mark.parametrize(("case", "form"), [("gpt", "torch"), ("llama", "torch_dist")])
def test_an_export_without_the_padding_runs_in_transformers(written, case, form, tmp_path):
    source = f"checkpoint.load={written / case / form}", "data.tokenizer=byte"
    assert main(["task=export", *source, "model.vocab_size=257", f"export.out={tmp_path}/hf"]) == 0
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
        found = model(torch.from_numpy(TOKENS)).logits.numpy()
    assert found.shape[-1] == 257
    assert_gives_logits_of(written / case, found)


def test_a_run_starts_from_it_on_any_layout_and_resumes_without_it(written, tmp_path):
    source = shutil.copytree(written / "llama/torch_dist", tmp_path / "source")
    command = [f"checkpoint.load={source}", "data.tokenizer=byte", "device=cpu", "train.steps=3"]
    command += ["train.global_batch=3", "eval.batches=1"]
    assert main([*command, f"run_dir={tmp_path}/one"]) == 0
    command += [f"run_dir={tmp_path}/three"]
    assert main([*command, "parallel.dp=3", "ddp=fsdp", "train.stop_at=1"]) == 0
    shutil.rmtree(source)
    assert main(command) == 0
    one, three = (
        [row["train/loss"] for row in metrics(tmp_path / run)] for run in ("one", "three")
    )
    assert three == pytest.approx(one, rel=1e-4)


def test_transformer_engines_names_and_zero_centered_norms(written, tmp_path):
    def edit(state):
        model = state["model"]
        model |= {name: gain - 1 for name, gain in model.items() if name.endswith("norm.weight")}
        model["decoder.layers.0.mlp.linear_fc1._extra_state"] = io.BytesIO(b"fp8 state")
        model["decoder.layers.0.mlp.linear_fc2._extra_state"] = torch.ones(3, dtype=torch.uint8)
        renamed(
            {
                r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
                r"pre_mlp_layernorm\.": "mlp.linear_fc1.layer_norm_",
            }
        )(state)

    copy = edited(written / "options", tmp_path / "copy", edit, apply_layernorm_1p=True)
    assert_gives_logits_of(written / "options", logits(copy))


def as_legacy_model(state, version):
    """Rewrite one rank's file of the `gpt` case as Megatron-LM wrote it before megatron-core."""
    stack, attention = (
        ("transformer", "attention") if version < 3 else ("encoder", "self_attention")
    )
    names = {
        "^decoder": stack,
        "self_attention": attention,
        "linear_qkv": "query_key_value",
        "linear_proj": "dense",
        "linear_fc1": "dense_h_to_4h",
        "linear_fc2": "dense_4h_to_h",
        "pre_mlp": "post_attention",
        "layernorm": "layernorm" if version < 3 else "norm",
    }
    renamed(names)(state)
    for key in ("model0", "model1"):
        flat, state[key] = state[key], {"language_model": {}}
        for name, tensor in flat.items():
            if name.endswith("_extra_state"):
                continue
            values = tensor
            if "query_key_value" in name and version < 2:
                heads = tensor.unflatten(0, (-1, 3, 8))
                values = (heads.transpose(1, 2) if version else heads.transpose(0, 1)).flatten(0, 2)
            section, _, rest = name.partition(".")
            if section == "output_layer":
                state[key]["word_embeddings_for_head"] = {rest: values}
            else:
                state[key]["language_model"].setdefault(section, {})[rest] = values
    state["checkpoint_version"] = float(version)
    if not version:
        del state["checkpoint_version"]


@pytest.mark.parametrize("version", [0, 1, 2, 3])
def test_the_legacy_models_names_and_orders_of_qkv(written, version, tmp_path):
    copy = edited(
        written / "gpt",
        tmp_path / "copy",
        lambda s: as_legacy_model(s, version),
        zipped=version > 1,
    )
    (copy / "iter_0000100").rename(copy / "release")
    (copy / "latest_checkpointed_iteration.txt").write_text("release\n")
    assert_gives_logits_of(written / "gpt", logits(copy))


def test_args_within_the_distributed_checkpoint(written, tmp_path):
    """From core 0.19, an entry that holds a list takes the place of common.pt."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

    folder = shutil.copytree(written / "llama/torch_dist/iter_0000100", tmp_path / "copy")
    (rank, *_) = edited(written / "llama", tmp_path / "ranks").glob("*/*/*.pt")
    torch.save([{"args": torch.load(rank, weights_only=False)["args"]}], record := io.BytesIO())
    with (folder / "__0_0.distcp").open("ab") as file:
        place = _StorageInfo("__0_0.distcp", file.tell(), file.write(record.getvalue()))
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["common_state/shard_0_1"] = BytesStorageMetadata()
    metadata.storage_data[MetadataIndex("common_state/shard_0_1")] = place
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    (folder / "common.pt").unlink()
    assert_gives_logits_of(written / "llama", logits(folder))


def test_the_tracker_file_chooses_the_iteration(written, tmp_path):
    copy = shutil.copytree(written / "llama/torch", tmp_path / "copy")
    shutil.copytree(written / "gpt/torch/iter_0000100", copy / "iter_0000200")
    assert_gives_logits_of(written / "llama", logits(copy))


def test_a_pickle_runs_no_code(written, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    copy = edited(written / "llama", tmp_path / "copy", note=MakesFolder())
    assert_gives_logits_of(written / "llama", logits(copy))
    assert not (tmp_path / "made").exists()
    torch.load(next(copy.glob("*/*/*.pt")), weights_only=False)
    assert (tmp_path / "made").exists()


def test_the_architecture_is_read_without_torch_or_megatron(written):
    script = (
        "import sys; from runner.weights.selection import source_at\n"
        "from runner.config.schema import Config\n"
        "sources = (source_at([path], 'model') for path in sys.argv[1:])\n"
        "print(*(source.settings(Config())['model.name'] for source in sources))\n"
        "assert not {'torch', 'megatron'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, written / "gpt/torch", written / "llama/torch_dist"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "gpt llama\n"
