"""Run Python on emulated GPUs: `python -m tests.cuda.emulator -m runner +exp=gpt_tp2_pp2`."""

import os
import sys

from tests.cuda import emulator

if obstacle := emulator.obstacle():
    sys.exit(obstacle)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | emulator.environment())
