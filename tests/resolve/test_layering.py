"""The resolver as a pure function, against the rules as docs/configuration.md states them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config import keys
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.section import Use, declarations
from runner.resolve.layering import StoredSettings, resolve
from runner.tasks import with_task

pytestmark = pytest.mark.fast

DEFAULTS = keys.values(Config()) | {"train.steps": 1000}
TASKS = {Use.RESUME: "train", Use.BRANCH: "train", Use.FINE_TUNE: "train", Use.EVALUATE: "eval"}

# Written by hand from the manual, and not from the keys' scopes. Each key's default comes first.
MODEL = {
    "model.layers": [4, 2, 6],
    "model.bias": [True, False],
    "model.window": [None, 8],
    "model.moe.experts": [0, 4],
    "model.rope.theta": [10000.0, 500.0],
}
SOURCES = {"model.pretrained": [None, "one", "two"], "checkpoint.weights": ["model", "ema"]}
DATA = {
    "data.seq_len": [128, 16, 32],
    "data.bos": [True, False],
    "data.isolate_documents": [False, True],
    "data.text_field": ["text", "meta:text", "own.py:body"],
    "data.split": [[969.0, 30.0, 1.0], [8.0, 1.0, 1.0]],
    "data.seed": [None, 5],
    "train.global_batch": [24, 12, 48],
}
TRAINING = {
    "seed": [1234, 7],
    "optim.lr": [1e-3, 1e-5, 3e-4],
    "optim.name": ["adamw", "sgd", "torch.optim:RMSprop"],
    "ema.decay": [None, 0.9],
    "clip.max_norm": [1.0, None],
    "schedule.name": ["cosine", "constant"],
    "model.dropout": [0.0, 0.1],
    "eval.every": [100, 3],
    "diagnostics.every": [None, 2],
    "train.steps": [1000, 6, 9],
}
LAYOUT = {
    "parallel.tp": [1, 2],
    "parallel.dp": [1, 3],
    "ddp.name": ["torch", "fsdp"],
    "optim.zero": [False, True],
    "train.recompute": [False, True],
}
LAUNCH = {
    "checkpoint.keep": [3, None],
    "checkpoint.every": [1000, 1],
    "wandb.mode": ["auto", "offline"],
    "launcher.threads": [None, 2],
    "device": ["auto", "cpu"],
}
ONE_COMMAND = {"train.stop_at": [None, 5], "checkpoint.allow_data_change": [False, True]}
POOL = MODEL | SOURCES | DATA | TRAINING | LAYOUT | LAUNCH | ONE_COMMAND
KEPT = {
    Use.RESUME: MODEL | SOURCES | DATA | TRAINING | LAYOUT | LAUNCH,
    Use.BRANCH: MODEL | DATA | TRAINING,
    Use.FINE_TUNE: MODEL,
    Use.EVALUATE: MODEL | DATA | {"model.dropout": "which an export writes"},
}

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
uses = st.sampled_from(list(TASKS))
some_keys = st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in POOL.items()})


def resolved(use, saved, typed=(), preset=(), task=None):
    typed, preset = dict(typed), dict(preset)
    asked = {"train.steps": 1000, "task": task or TASKS[use]} | preset | typed
    request = Request(
        with_task(keys.replace(Config(), asked), asked["task"]), frozenset(typed), frozenset(preset)
    )
    request, problems = resolve(request, [StoredSettings("RUN", use, DEFAULTS | saved)])
    return keys.values(request.config), problems


@seeded
@given(uses, some_keys, some_keys, some_keys)
def test_each_value_comes_from_the_strongest_layer_that_has_it(use, saved, typed, preset):
    values, problems = resolved(use, saved, typed, preset)
    asked, stored = preset | typed, DEFAULTS | saved
    kept = KEPT[use].keys() - (LAYOUT.keys() if asked.keys() & LAYOUT else set())
    for key in POOL:
        assert values[key] == asked.get(key, stored[key] if key in kept else DEFAULTS[key]), key
    fixed = MODEL | (SOURCES if use is Use.RESUME else {})
    conflicts = {key for key in asked.keys() & fixed if asked[key] != stored[key]}
    assert {problem.partition("=")[0] for problem in problems} == conflicts


@seeded
@given(uses, some_keys, some_keys)
def test_a_presets_key_counts_as_a_typed_one(use, saved, asked):
    typed, preset = resolved(use, saved, typed=asked), resolved(use, saved, preset=asked)
    assert typed[0] == preset[0]
    assert len(typed[1]) == len(preset[1])


@seeded
@given(some_keys, st.data())
def test_a_resume_is_the_same_whichever_of_its_keys_are_typed_again(saved, data):
    saved = {key: value for key, value in saved.items() if key not in ONE_COMMAND}
    again = data.draw(st.sets(st.sampled_from(sorted(POOL))))
    if again & LAYOUT.keys():
        again |= LAYOUT.keys()
    typed = {key: (DEFAULTS | saved)[key] for key in again}
    assert resolved(Use.RESUME, saved, typed) == (DEFAULTS | saved, [])


def test_a_resume_drops_only_the_keys_of_one_command():
    """A new key in a section without a scope would be lost silently."""
    dropped = {key.name for key in declarations(Config) if key.scope.name == "COMMAND"}
    other_tasks = ("verify.", "samples.", "export.", "serve.", "plan.")
    assert {key for key in dropped if not key.startswith(other_tasks)} == {
        *("task", "run_dir", "from_environment", "from_machine", "train.stop_at"),
        *("checkpoint.allow_data_change", "eval.split", "eval.out", "prepare.out"),
        *("launcher.dry_run", "launcher.wait", "launcher.skip_invalid"),
        "data.builtin_text",  # by which a preset asks for the user's own data
        *("data.chat_template", "model.lora.base"),  # the checkpoint itself has these
    }


CODE = [
    (Use.RESUME, "train", "callbacks", ["own.py:Stop"], []),
    (Use.RESUME, "train", "data.provider", "own.py:sevens", None),
    (Use.BRANCH, "train", "model.loss", "own.py:loss", None),
    (Use.BRANCH, "train", "optim.name", "os:system", "adamw"),
    (Use.EVALUATE, "eval", "data.provider", "own.py:sevens", None),
]


@pytest.mark.parametrize("use, task, key, code, without", CODE)
def test_stored_code_is_never_inherited_and_never_dropped_unasked(use, task, key, code, without):
    values, [problem] = resolved(use, {key: code}, task=task)
    assert values[key] == DEFAULTS[key]
    assert keys.spell(key, code) in problem
    for again in (code, without):
        values, problems = resolved(use, {key: code}, {key: again}, task=task)
        assert (values[key], problems) == (again, [])


def test_stored_code_that_a_task_doesnt_use_is_no_obstacle():
    saved = {"callbacks": ["a.py:B"], "data.provider": "a.py:b", "model.loss": "a.py:c"}
    assert resolved(Use.EVALUATE, saved, task="generate")[1] == []
    assert resolved(Use.FINE_TUNE, saved)[1] == []


def test_a_layer_must_be_named_again_but_its_file_may_move():
    saved = {"model.mlp": "own.py:Mlp"}
    assert resolved(Use.EVALUATE, saved, {"model.mlp": "moved/own.py:Mlp"})[1] == []
    for typed in ({}, {"model.mlp": None}, {"model.mlp": "own.py:Other"}):
        [problem] = resolved(Use.EVALUATE, saved, typed)[1]
        assert "model.mlp=own.py:Mlp" in problem


def test_a_resume_submits_again_but_runs_no_stored_shell_line():
    saved = {"launcher.name": "slurm", "launcher.partition": "gpu", "launcher.setup": ["rm x"]}
    values, [problem] = resolved(Use.RESUME, saved)
    assert (values["launcher.partition"], values["launcher.setup"]) == ("gpu", [])
    assert "launcher.setup" in problem
    values, problems = resolved(Use.RESUME, saved, {"launcher.name": "local"})
    assert (values["launcher.partition"], problems) == (None, [])


def test_one_length_replaces_another():
    saved = {"train.steps": None, "train.samples": 96}
    assert [resolved(Use.RESUME, saved)[0][key] for key in saved] == [None, 96]
    assert [resolved(Use.RESUME, saved, {"train.steps": 9})[0][key] for key in saved] == [9, None]


def test_a_micro_batch_is_kept_as_long_as_it_fits_the_layout():
    saved = {"train.micro_batch": 8}
    assert resolved(Use.RESUME, saved, {"parallel.dp": 3})[0]["train.micro_batch"] == 8
    assert resolved(Use.RESUME, saved, {"parallel.dp": 2})[0]["train.micro_batch"] is None
    assert resolved(Use.RESUME, saved, {"parallel.dp": 5})[0]["train.micro_batch"] is None
    saved = {"train.micro_batch": 2}  # at dp=5 no size gives equal shares of 24 samples
    assert resolved(Use.RESUME, saved, {"parallel.dp": 5})[0]["train.micro_batch"] == 2


def test_what_lockstep_chose_for_a_machine_is_chosen_again_but_for_the_precision():
    saved = {"device": "cuda", "train.compile": True, "precision.name": "bf16"}
    chosen = saved | {"from_machine": ["device", "train.compile"]}
    values, _ = resolved(Use.RESUME, chosen, {"precision.name": "auto"})
    assert [values[key] for key in saved] == ["auto", "auto", "bf16"]
    assert [resolved(Use.RESUME, saved)[0][key] for key in saved] == ["cuda", True, "bf16"]


EXACT = {"train.exact": True, "train.exact_max_tp": 2, "train.micro_batch": 4}


def test_an_exact_run_stays_exact_with_the_sizes_that_decide_its_bits():
    saved = EXACT | {"precision.name": "bf16"}
    for use in (Use.RESUME, Use.BRANCH, Use.EVALUATE):
        values, problems = resolved(use, saved, {"parallel.dp": 2})
        assert ({key: values[key] for key in saved}, problems) == (saved, [])
    assert "decides the bits" in resolved(Use.RESUME, saved, {"train.micro_batch": 2})[1][0]
    assert resolved(Use.BRANCH, saved, {"train.micro_batch": 2})[1] == []
    values, _ = resolved(Use.RESUME, saved, {"train.exact": False})
    assert [values[key] for key in EXACT] == [False, None, None]


def test_a_context_is_stretched_from_the_length_that_the_weights_have():
    saved = {"model.name": "llama", "model.max_positions": 64}
    yarn = {"model.rope.scaling": "yarn", "model.rope.factor": 4, "model.max_positions": 256}
    values, problems = resolved(Use.FINE_TUNE, saved, yarn)
    assert (values["model.rope.original_positions"], problems) == (64, [])
    assert resolved(Use.FINE_TUNE, saved | {"model.name": "gpt"}, {"model.max_positions": 256})[1]


def test_the_entries_of_an_open_key_are_kept_one_by_one_with_their_expressions():
    saved = {
        "vars": {"token": "secret", "other": "secret"},
        "from_environment": {"vars.token": "${oc.env:A}", "vars.other": "${oc.env:B}"},
    }
    request = Request(keys.replace(Config(), {"vars": {"other": 1}}), frozenset({"vars.other"}))
    config = resolve(request, [StoredSettings("RUN", Use.RESUME, DEFAULTS | saved)])[0].config
    assert config.vars == {"token": "secret", "other": 1}
    assert config.from_environment == {"vars.token": "${oc.env:A}"}


def test_the_expression_of_a_base_follows_its_adapters_from_run_to_run():
    saved = {"model.lora.rank": 2, "from_environment": {"model.pretrained": "${oc.env:A}"}}
    tuned, _ = resolved(Use.FINE_TUNE, saved)
    exported, _ = resolved(Use.EVALUATE, tuned, task="export")
    assert exported["from_environment"] == {"model.lora.base": "${oc.env:A}"}
