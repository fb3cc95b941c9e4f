"""Starting processes on the null GPU, from a Python that needn't have a CUDA build itself."""

import ast
import math
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

from tests.null_gpu import build

PYTHONS_VARIABLE = "NULL_GPU_PYTHONS"

# With neither precision, compilation nor the micro-batch set.
GPT2_124M = [
    "+exp=gpt2_124m",
    "parallel.dp=1",
    "data.tokenizer=byte",
    "data.builtin_text=true",
    "train.global_batch=64",
    "precision=auto",
    "train.compile=auto",
]
LLAMA_1B = [
    "model=llama",
    "model.layers=16",
    "model.hidden=2048",
    "model.heads=32",
    "model.kv_heads=8",
    "model.ffn_hidden=8192",
    "model.vocab_size=128256",
    "model.tied=true",
    "data.seq_len=2048",
    "train.global_batch=8",
]


def cuda_pythons():
    """Those in NULL_GPU_PYTHONS, or else this one if it has a CUDA build of PyTorch."""
    if listed := os.environ.get(PYTHONS_VARIABLE):
        return listed.split(os.pathsep)
    return [sys.executable] if build.is_cuda_build() else []


class NullGpu:
    """Its processes work in `folder`, and share a compile cache that starts empty."""

    def __init__(self, python, folder):
        self.python, self.folder = Path(python).absolute(), Path(folder)
        self.cache = self.folder / "inductor"

    def run(self, *arguments, **variables):
        """Run Python with `arguments`, and return its output. `variables` are in README.md."""
        environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        environment |= {"PYTHONPATH": str(build.ROOT), "NULL_GPU_CACHE": str(self.cache)}
        environment |= {name: str(value) for name, value in variables.items()}
        done = subprocess.run(
            [self.python, "-m", "tests.null_gpu", *arguments],
            cwd=self.folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def probe(self, name, *arguments, variables=None, **options):
        """The result of a function in `probes.py`, called in a new process."""
        (file := self.folder / "probe.pickle").write_bytes(pickle.dumps((name, arguments, options)))
        program = "import sys, tests.null_gpu.probes as probes; probes.main(sys.argv[1])"
        self.run("-c", program, file, **variables or {})
        return pickle.loads(file.read_bytes())

    def unaligned_buffers(self):
        """The lines in which Inductor's output notes that it takes a buffer as unaligned."""
        modules = [path.read_text() for path in self.cache.rglob("*.py")]
        assert any("assert_alignment" in text for text in modules), "Inductor wrote no such notes"
        return [line for text in modules for line in re.findall(r"# .*not aligned", text)]

    def kernel_sizes(self):
        """For each Triton kernel, about how many elements it works on."""
        sizes = {}
        for path in self.cache.rglob("*.py"):
            kernels = re.findall(r"size_hints=(\{.*?\}).*?def (\w+)", path.read_text(), re.DOTALL)
            sizes |= {name: math.prod(ast.literal_eval(hints).values()) for hints, name in kernels}
        return sizes

    def float_instructions(self):
        """The arithmetic on fp32 values in all Triton kernels, as PTX spells it."""
        ptx = "".join(path.read_text() for path in self.cache.rglob("*.ptx"))
        return set(re.findall(r"\b(?:add|sub|mul|fma|mad|div|ex2)\.[\w.]*f32\w*", ptx))

    def load_widths(self):
        """For each Triton kernel, the bytes of each of its loads from global memory.

        The autotuner may compile a kernel several times. This is the version with the widest.
        """
        versions = {}
        for path in self.cache.rglob("*.ptx"):
            ptx = path.read_text()
            loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
            copies = re.findall(r"cp\.async\S*global.*\], (0x\w+)", ptx)  # to shared memory
            widths = [int(count or 1) * int(bits) // 8 for count, bits in loads]
            widths += [int(size, 16) for size in copies]
            versions.setdefault(path.stem, []).append(widths or [0])
        return {name: max(all_widths, key=max) for name, all_widths in versions.items()}
