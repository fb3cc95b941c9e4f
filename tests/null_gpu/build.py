"""Compiling the library that stands in for NVIDIA's, for the PyTorch that this Python has."""

import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LIBRARY = "libcuda.so.1"  # the driver's name, as PyTorch and Triton also open it by name
CALLERS = ("torch_cuda", "c10_cuda", "torch_python", "torch_cpu", "caffe2_nvrtc")
# What the callers import beyond this, such as the libraries' version numbers, stays real.
REPLACED = re.compile(
    r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|ncclComm(Destroy|Abort|Finalize)"
    r"|cudnn(Backend|SetStream|GetStream|Destroy$)"
)


def site_packages():
    return Path(importlib.util.find_spec("torch").origin).parents[1]


def is_cuda_build():
    """Whether PyTorch came with CUDA's libraries and headers, and with Triton, as from PyPI."""
    return bool(_runtime_headers()) and (site_packages() / "triton").is_dir()


def environment():
    """The variables under which a new process of this Python has a null GPU."""
    folder = _build()
    cache = os.environ.get("NULL_GPU_CACHE", str(folder / "inductor"))
    paths = [ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        # What is built and tuned here must never reach a real GPU's caches.
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": f"{cache}/triton",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool's processes take longer to start than this
    }


def _runtime_headers():
    return [path.parent for path in site_packages().glob("nvidia/*/include/driver_types.h")]


def _build():
    """The folder with the library, which is compiled on first use."""
    inputs = [*sorted((HERE / "library").iterdir()), Path(__file__)]
    torch_version = site_packages() / "torch/version.py"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*inputs, torch_version]))
    folder = ROOT / "build" / f"null-gpu-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (link := folder / "libcuda.so").exists():
            _compile([path for path in inputs if path.suffix == ".c"], folder / LIBRARY)
            link.symlink_to(LIBRARY)
    return folder


def _compile(sources, library):
    (headers,) = _runtime_headers()
    driver_header = (headers / "cuda.h").read_text()
    (version,) = re.findall(r"#define CUDA_VERSION (\d+)", driver_header)
    # Triton has the compiler's headers, which the runtime's include.
    includes = [f"-I{headers}", f"-I{site_packages()}/triton/backends/nvidia/include"]
    flags = ["-O1", "-shared", "-fPIC", "-Wall", f"-DBUILT_FOR_CUDA={version}", *includes]
    with tempfile.NamedTemporaryFile("w", suffix=".c") as defaults:
        for name in _replaced_functions(driver_header):  # weak, so a stand-in takes its place
            print(f"__attribute__((weak)) int {name}(void) {{ return 0; }}", file=defaults)
        defaults.flush()
        linking = [f"-Wl,-soname,{LIBRARY}", "-ldl", "-lrt", "-o", library]
        subprocess.run(["gcc", *flags, *sources, defaults.name, *linking], check=True)


def _replaced_functions(driver_header):
    callers = [site_packages() / f"torch/lib/lib{name}.so" for name in CALLERS]
    listing = subprocess.run(["nm", "-Du", *callers], capture_output=True, text=True, check=True)
    imported = re.findall(r" U (\w+)", listing.stdout)
    of_driver = re.findall(r"CUresult CUDAAPI (cu\w+)", driver_header)  # Triton may call any
    names = {*imported, *of_driver, *(f"{name}_v2" for name in of_driver)}
    return sorted(filter(REPLACED.match, names))
