"""What the wheel holds. `.ci/installs` installs it for real, and from the git URL."""

import os
import subprocess
import zipfile

from tests.support import metrics, tiny


def test_the_wheel_has_no_top_level_models_or_conf(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {
        "runner",
        "hydra_plugins",
    }
    assert {"runner/models/families/gpt.py", "runner/conf/exp/gpt_tp2_pp2.yaml"} <= set(names)


def test_the_main_command_works_beside_a_users_models_and_conf(installed_wheel, tmp_path):
    for folder in ("models", "conf"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").write_text("raise SystemExit('the wrong package')")
    (tmp_path / "conf/config.yaml").write_text("seed: wrong")
    command = [installed_wheel, "-m", "runner", *tiny("parallel.pp=2", "train.steps=2")]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank}:" in result.stdout for rank in range(2))
    (run_dir,) = (tmp_path / "outputs").iterdir()
    assert [row["step"] for row in metrics(run_dir)] == [1, 2]
