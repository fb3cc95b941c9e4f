"""Installing the wheel beside this environment's dependencies, without a network."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support import ROOT


def build_wheel(out):
    """As `python -m build` makes it: from the sdist."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", out, ROOT], check=True)
    return next(out.glob("*.whl"))


def clean_environment(folder, wheel):
    """The Python of a new environment with `wheel`, what that declares it needs, and no more."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps"]
    subprocess.run([*install, "--no-compile", "--target", packages, wheel], check=True)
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
