"""A retired key: what was stored with it still opens, and it can't be set."""

import pytest

from runner.config import keys
from runner.config.migrations import ADDED, RETIRED, had_old_value, upgraded
from runner.config.request import parse
from runner.config.schema import Config
from runner.config.sharing import as_tree
from runner.tracking.runs.records import JobSpec
from tests.support import refusal

retired = pytest.mark.parametrize("key", RETIRED)


@pytest.mark.fast
def test_added_keys_are_in_the_schema_and_retired_ones_are_not():
    assert ADDED.keys() <= keys.NAMES and not RETIRED.keys() & keys.NAMES


@pytest.mark.fast
@retired
def test_a_stored_config_and_a_job_record_open_without_it(key):
    today = keys.values(Config(seed=7))
    stored = today | {key: "old"}
    assert upgraded(stored) == today
    assert keys.values(JobSpec(config=stored).request.config) == today


@pytest.mark.fast
@retired
def test_the_old_behaviour_is_that_of_another_value_or_of_the_first_release(key):
    today = keys.values(Config())
    first_release = {name: value for name, value in today.items() if name != "data.packing"}
    assert had_old_value(key, today | {key: "old"}) and had_old_value(key, first_release)
    assert not had_old_value(key, today | {key: RETIRED[key].kept})
    assert not had_old_value(key, today)


@pytest.mark.fast
@retired
def test_a_runs_config_file_may_list_only_the_value_that_stays(key):
    def problems(value):
        return parse(as_tree({key: value}), frozenset(), frozenset({key}))[1]

    assert problems(RETIRED[key].kept) == {}
    assert problems("old")[key].startswith(f"{key} is no longer a key")


@retired
@pytest.mark.parametrize("flags", [[], ["--cfg", "job"]])
def test_typing_it_is_refused(key, flags, capfd):
    message = refusal(capfd, keys.spell(key, RETIRED[key].kept), *flags)
    assert f"{key} is no longer a key: {RETIRED[key].now}; leave it out" in message
