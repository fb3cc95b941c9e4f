"""The package as users get it, run from a folder of their own."""

import os
import subprocess
import zipfile

import pytest

from tests.installing import clean_environment
from tests.support import metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed_from_git(project_copy, tmp_path_factory):
    return clean_environment(tmp_path_factory.mktemp("git"), f"git+{project_copy.as_uri()}")


def test_the_wheel_has_no_top_level_models_or_conf(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {
        "runner",
        "hydra_plugins",
    }
    assert {"runner/models/families/gpt.py", "runner/conf/exp/gpt_tp2_pp2.yaml"} <= set(names)


@pytest.mark.parametrize("source", ["installed_wheel", "installed_from_git"])
def test_the_main_command_works_beside_a_users_models_and_conf(source, request, tmp_path):
    for folder in ("models", "conf"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").write_text("raise SystemExit('the wrong package')")
    (tmp_path / "conf/config.yaml").write_text("seed: wrong")
    command = [
        request.getfixturevalue(source),
        "-m",
        "runner",
        "+exp=gpt_tp2_pp2",
        "train.steps=2",
        "eval.batches=1",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank}:" in result.stdout for rank in range(4))
    (run_dir,) = (tmp_path / "outputs").iterdir()
    assert [row["step"] for row in metrics(run_dir)] == [1, 2]
