"""Emulated GPUs for a CPU build of PyTorch. README.md says what they can and can't show."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
TORCH_VERSION = "2.13.0"  # it uses private interfaces, so it follows constraints.txt
LIBRARY_VARIABLE = "LOCKSTEP_EMULATOR_LIBRARY"
DEVICES = 8


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def obstacle():
    """Why the emulator can't run with the installed PyTorch, or None."""
    version = importlib.metadata.version("torch")
    if version.partition("+")[0] != TORCH_VERSION:
        return f"the CUDA emulator is written for PyTorch {TORCH_VERSION}, not {version}"
    if (torch_folder() / "lib/libtorch_cuda.so").exists():
        return "the CUDA emulator needs the CPU build of PyTorch"
    return None


def environment():
    """Variables under which each new Python process has emulated GPUs. Compiles on first use."""
    source, torch = HERE / "device.cpp", torch_folder()
    digest = hashlib.sha256(source.read_bytes() + bytes(torch)).hexdigest()[:12]
    library = ROOT / "build" / f"cuda-emulator-{digest}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include"]
            links = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
            partial = library.with_suffix(".partial")
            subprocess.run(["g++", *flags, source, "-o", partial, *links], check=True)
            partial.rename(library)
    paths = [HERE / "site", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {LIBRARY_VARIABLE: str(library), "PYTHONPATH": os.pathsep.join(map(str, paths))}


def install():
    """Give this process emulated GPUs. It must not have imported torch yet."""
    ctypes.CDLL(torch_folder() / "lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
    from tests.cuda.emulator import collectives, kernels, runtime

    runtime.install(library)
    kernels.install()
    collectives.install()
