"""The host's time to launch a compiled micro-batch on the null GPU, beside an H100's to run it.

The host's is measured, as the CPU time of the thread that launches. It leaves out the real driver's
share of each launch. The GPU's is an estimate from the model's FLOPs.
"""

import argparse
import statistics
import tempfile

from tests.null_gpu.machine import GPT2_124M, LLAMA_1B, NullGpu

H100_FLOPS_PER_S = 989e12
# Each with an MFU a little above the best published, as a faster GPU is the harder test.
MODELS = {"GPT-2 124M": (GPT2_124M, 0.45), "Llama 1B": (LLAMA_1B, 0.55)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="one with a CUDA build of PyTorch")
    parser.add_argument("overrides", nargs="*", help="such as train.compile=false")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    for name, (command, mfu) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            null_gpu, overrides = NullGpu(options.python, folder), [*command, *options.overrides]
            ((cold,),) = null_gpu.probe("training", overrides)
            ((warm,),) = null_gpu.probe("training", overrides, timed_steps=options.steps)
        count = warm["micro_batches"]
        host_ms = [1000 * seconds / count for seconds in warm["host_s"]]
        gpu_ms = 1000 * warm["micro_batch_flops"] / (mfu * H100_FLOPS_PER_S)
        print(f"{name}, in micro-batches of {warm['micro_batch']}:")
        print(f"  {len(warm['step'].launches) / count:.0f} launches")
        spread = f"{min(host_ms):.1f} to {max(host_ms):.1f}"
        print(f"  host {statistics.median(host_ms):.1f} ms ({spread})")
        print(f"  GPU {gpu_ms:.0f} ms, estimated at {mfu:.0%} MFU")
        print(f"  first step {cold['first_step_s']:.1f} s, and {warm['first_step_s']:.1f} s cached")


if __name__ == "__main__":
    main()
