"""A few of the random mixes of `python -m benchmarks.mixes`, and that they would notice a fault."""

import dataclasses
import math

import pytest

from benchmarks.mixes.checking import run_mix, tolerance_of
from benchmarks.mixes.drawing import Mix, draw_mix, settings_of
from benchmarks.mixes.features import BASE, FEATURES, LAYOUT_OPTIONS, write_inputs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.mark.parametrize("seed", range(3))
def test_a_mix_resumes_on_another_layout_and_matches_one_process(seed, inputs, tmp_path):
    mix = draw_mix(seed)
    size, where = run_mix(mix, tmp_path, inputs)
    assert size <= tolerance_of(mix), f"{where}; see python -m benchmarks.mixes --seed {seed}"


@pytest.mark.fast
def test_two_hundred_mixes_have_every_variant_of_every_feature_and_layout_option():
    mixes = [draw_mix(seed) for seed in range(200)]
    assert {len(mix.features) for mix in mixes} == {4, 5, 6}
    drawn = [(mix.settings | layout).items() for mix in mixes for layout in mix.layouts]
    for entry in (*FEATURES.values(), *LAYOUT_OPTIONS.values()):
        for variant in entry.overrides.split(" | "):
            assert any(settings_of(variant).items() <= settings for settings in drawn), variant


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("optim.lr=5.05e-3", ""),  # 1% more, in one step
        ("ema.decay=0.79", "ema/"),  # which no metric of training shows
        ("optim.betas=[0.9,0.951]", "optimizer/exp_avg_sq/"),
    ],
)
def test_a_small_change_in_the_last_step_exceeds_the_tolerance(fault, place, inputs, tmp_path):
    settings = settings_of(f"{BASE} model.layers=1 ema.decay=0.8")
    mix = Mix((), settings, ({}, settings_of(fault)), stop_at=3)
    size, where = run_mix(mix, tmp_path, inputs)
    assert 10 * tolerance_of(mix) < size < math.inf and where.startswith(place)


def test_a_refused_mix_does_not_hold(inputs, tmp_path):
    mix = draw_mix(0)
    refused = dataclasses.replace(mix, settings=mix.settings | {"model.heads": "5"})
    assert run_mix(refused, tmp_path, inputs) == (math.inf, "command 1 exited with 2")
