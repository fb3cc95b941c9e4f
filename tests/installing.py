"""Installing the project as a user would, without fetching PyTorch again."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def copy_project(target):
    """The files that a clone would have, as a repository of their own."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "outputs", "build", "dist")
    shutil.copytree(ROOT, target, symlinks=True, ignore=ignored)
    git = ["git", "-C", target, "-c", "user.name=tests", "-c", "user.email=tests@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    return target


def build_wheel(project, out):
    """As `python -m build` makes it: from the sdist."""
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", out, project], check=True
    )
    return next(out.glob("*.whl"))


def clean_environment(folder, source):
    """The Python of a new environment with `source`, what that declares it needs, and no more."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--no-compile", "--target", packages, source], check=True)
    _link_requirements(next(metadata.distributions(path=[str(packages)])), {""}, packages, set())
    return folder / "bin/python"


def _link_requirements(distribution, extras, packages, seen):
    for requirement in map(Requirement, distribution.requires or ()):
        wanted = not requirement.marker or any(
            requirement.marker.evaluate({"extra": e}) for e in extras
        )
        if wanted and (key := (requirement.name, *requirement.extras)) not in seen:
            seen.add(key)
            found = metadata.distribution(requirement.name)
            assert requirement.specifier.contains(found.version, prereleases=True), requirement
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not os.path.lexists(packages / top):
                    (packages / top).symlink_to(found.locate_file(top))
            _link_requirements(found, {"", *requirement.extras}, packages, seen)
