"""`checkpoint.load=[a,b,c]`, against the mean of what PyTorch's own converter reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from runner.__main__ import main
from tests.support import last_checkpoint, metrics, refusal, saved_tensors, tiny, train

SMALL = ("model.layers=2", "optim.lr=1e-2")
STEPS = (2, 4, 6)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("average") / "run"
    train(folder, *SMALL, "checkpoint.every=2", "ema.decay=0.9")
    return folder


def checkpoints(run):
    return [run / "checkpoints" / f"iter_{step:07d}" for step in STEPS]


def load(paths):
    return f"checkpoint.load=[{','.join(map(str, paths))}]"


def mean(paths, which="model"):
    saved = [saved_tensors(path) for path in paths]
    return {
        key.removeprefix(f"{which}/"): (
            sum(one[key].double() for one in saved) / len(saved)
        ).float()
        for key in saved[0]
        if key.startswith(f"{which}/")
    }


def exported(out, *arguments):
    assert main(["task=export", "export.format=safetensors", f"export.out={out}", *arguments]) == 0
    return load_file(out / "model.safetensors")


def assert_same_bits(tensors, expected):
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize("which", ["model", "ema"])
def test_an_export_is_the_mean(run, which, tmp_path):
    tensors = exported(tmp_path / "out", load(checkpoints(run)), f"checkpoint.weights={which}")
    assert_same_bits(tensors, mean(checkpoints(run), which))


@pytest.mark.parametrize(
    "layout", [["parallel.tp=2", "parallel.pp=2"], ["parallel.dp=3", "ddp=fsdp"]], ids=" ".join
)
def test_every_layout_loads_the_same_bits(run, layout, tmp_path):
    command = ["task=export", "export.format=release", f"export.out={tmp_path}/run/out"]
    assert main([*command, load(checkpoints(run)), *layout, "device=cpu"]) == 0
    tensors = saved_tensors(tmp_path / "run/out/release")
    assert_same_bits(
        {key.removeprefix("model/"): t for key, t in tensors.items()}, mean(checkpoints(run))
    )


def test_a_run_from_an_average_resumes_without_its_sources(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    command = (*SMALL, load(checkpoints(copy)))
    release = ["task=export", "export.format=release", f"export.out={tmp_path}/mean"]
    assert main([*release, command[-1]]) == 0
    expected = train(tmp_path / "whole", *SMALL, f"checkpoint.load={tmp_path}/mean")
    train(tmp_path / "parts", *command, "train.stop_at=3")
    shutil.rmtree(copy)
    assert train(tmp_path / "parts", *command) == expected


def test_paths_with_odd_characters(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second, third = checkpoints(run)
    names = {"007": first, "1e-3": second, "lr=0.1 (é)": second, "a=1,b=2": third, "[x]": third}
    for name, checkpoint in names.items():
        shutil.copytree(checkpoint, name)
    for number, (typed, paths) in enumerate(
        [
            ("[007,1e-3]", [first, second]),
            ("[007, lr=0.1 (é), 'a=1,b=2']", [first, second, third]),
            ("[007]", [first]),
            ("1e-3", [second]),
            ("a=1,b=2", [third]),
            ("'[x]'", [third]),
        ]
    ):
        assert_same_bits(
            exported(tmp_path / f"out{number}", f"checkpoint.load={typed}"), mean(paths)
        )


def test_a_sweep_over_lists(run, tmp_path):
    paths = [shutil.copytree(path, tmp_path / f"step={path.name}") for path in checkpoints(run)]
    lists = f"{load(paths[:2])},{load(paths).partition('=')[2]}"
    assert main(["-m", *tiny(*SMALL, "train.steps=3", f"run_dir={tmp_path}/sweep"), lists]) == 0
    points = [file.parent for file in tmp_path.glob("sweep/*/metrics.jsonl")]
    manifests = [json.loads((last_checkpoint(p) / "manifest.json").read_text()) for p in points]
    loaded = sorted(manifest["config"]["checkpoint.load"] for manifest in manifests)
    assert loaded == [list(map(str, paths[:2])), list(map(str, paths))]
    assert metrics(points[0]) != metrics(points[1])


@pytest.mark.parametrize(
    ("other", "asked", "said"),
    [
        ("model.activation=relu", [], "model.activation=gelu and model.activation=relu"),
        ("data.tokenizer=char", [], "data.tokenizer=byte and data.tokenizer=char"),
        (
            "model.ffn_hidden=128",
            ["checkpoint.weights=ema"],
            "other/checkpoints/iter_0000001 has no EMA",
        ),
    ],
)
def test_what_cannot_be_averaged_is_named(run, other, asked, said, tmp_path, capfd):
    train(tmp_path / "other", *SMALL, other, "train.steps=1")
    assert said in refusal(capfd, "task=eval", load([run, tmp_path / "other"]), *asked)


def test_a_run_is_averaged_with_a_fine_tuning_of_its_export(tmp_path):
    """The export's config.json sets `model.rope.original_positions`, which only scaling reads."""
    first, second, hf = (tmp_path / name for name in ("first", "second", "hf"))
    train(first, *SMALL, "model=llama", "train.steps=1")
    assert main(["task=export", f"checkpoint.load={first}", f"export.out={hf}"]) == 0
    train(second, *SMALL, "model=llama", "train.steps=1", f"model.pretrained={hf}")
    expected = mean([last_checkpoint(first), last_checkpoint(second)])
    assert_same_bits(exported(tmp_path / "out", load([first, second])), expected)


def test_a_bad_list_is_refused(run, tmp_path, capfd):
    assert "at least 1 item" in refusal(capfd, "task=eval", "checkpoint.load=[]")
    assert "no such folder" in refusal(capfd, "task=eval", load([tmp_path / "absent", run]))
    damaged = shutil.copytree(last_checkpoint(run), tmp_path / "damaged")
    (file,) = damaged.glob("*/*.distcp")
    file.write_bytes(bytes(file.stat().st_size))
    assert f"{damaged} is damaged" in refusal(capfd, "task=eval", load([damaged, run]))
