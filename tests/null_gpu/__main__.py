"""`python -m tests.null_gpu ARGUMENT...` is `python ARGUMENT...` on a null GPU."""

import os
import sys

from tests.null_gpu import build

if not build.is_cuda_build():
    sys.exit(f"the null GPU needs a CUDA build of PyTorch from pip, which {sys.executable} lacks")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | build.environment())
