"""Collect the wheels that a machine with PyTorch and transformers lacks for this project.

They are pyproject.toml's dependencies, at the versions of constraints.txt.
"""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
# PyTorch and transformers are there, and bring the others in the versions that they need.
PRESENT = {"torch", "numpy", "jinja2"}
PRESENT |= {"transformers", "huggingface-hub", "tokenizers", "safetensors", "rich"}
UNUSED = {"wandb"}  # it is large, and only imported by a run that logs to it
FOR_TESTS = ("pytest", "pytest-timeout", "hypothesis", "httpx")
FOR_TESTS_WITHOUT_DEPENDENCIES = ("megatron-core",)  # which are PyTorch and NumPy
WITHOUT_A_WHEEL = ("antlr4-python3-runtime",)  # Hydra's parser, which is pure Python
GLIBC_MINORS = range(17, 29)  # PyTorch's own wheels need glibc 2.28


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["serve"], *FOR_TESTS]
    return [line for line in listed if re.split(r"[^\w.-]", line)[0] not in PRESENT | UNUSED]


def collect(folder: Path, python_version: str, processor: str) -> None:
    def pip(*arguments: object) -> None:
        pinned = ["--quiet", "--constraint", ROOT / "constraints.txt"]
        subprocess.run([sys.executable, "-m", "pip", *map(str, [*arguments, *pinned])], check=True)

    for old in folder.glob("*.whl"):  # two versions of a package would stop the install
        old.unlink()
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    target = [f"--platform={name}_{processor}" for name in platforms]
    target += [f"--python-version={python_version}", "--only-binary=:all:", f"--dest={folder}"]
    with tempfile.TemporaryDirectory() as built:
        pip("wheel", "--no-deps", f"--wheel-dir={built}", *WITHOUT_A_WHEEL)
        pip("download", *target, f"--find-links={built}", *requirements())
    pip("download", *target, "--no-deps", *FOR_TESTS_WITHOUT_DEPENDENCIES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the wheels in it are replaced")
    parser.add_argument("--python-version", required=True, help="the target's, such as 3.12")
    parser.add_argument("--processor", default=platform.machine(), help="x86_64 or aarch64")
    options = parser.parse_args()
    collect(options.folder, options.python_version, options.processor)
    sizes = [wheel.stat().st_size for wheel in options.folder.glob("*.whl")]
    print(f"{options.folder} has {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB in all")


if __name__ == "__main__":
    main()
