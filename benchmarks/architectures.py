"""A tiny model of every causal type in `transformers`, for two steps against plain PyTorch.

python -m benchmarks.architectures [--types TYPE ...] [--whole] [OVERRIDE ...]

Lockstep trains under FSDP on two ranks, on packed documents, and exports the result. Plain PyTorch
takes each document on its own. Each step's loss and gradient norm, and every final weight, must
agree within 1e-4. A model may be refused, but if one trains to other results this exits with 1.
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from runner import api
from runner.models.fallback.configs import one_line
from tests.support import any_architecture as plain

TOLERANCE = 1e-4
MATCHES, WRONG, REFUSED, FAILS, UNTRIED = (
    "matches",
    "WRONG",
    "is refused",
    "fails",
    "has no tiny model",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["ddp=fsdp", "parallel.dp=2"])
    parser.add_argument("--types", nargs="+", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--whole", action="store_true", help="one document in each sample")
    parser.add_argument("--verbose", action="store_true", help="show what the runs print")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    out = os.fdopen(os.dup(1), "w", buffering=1)
    for stream in () if arguments.verbose else (1, 2):  # the ranks write to them too
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    types = defaultdict(list)
    for model_type in arguments.types:
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = try_type(
                model_type, Path(folder), arguments.overrides, not arguments.whole
            )
        types[verdict].append(model_type)
        print(f"{model_type:28} {verdict}: {detail}", file=out)
    print(
        f"\nOf {len(arguments.types)} types in transformers {transformers.__version__}:", file=out
    )
    for verdict, found in sorted(types.items()):
        names = "" if verdict == MATCHES else f": {' '.join(found)}"
        print(f"{len(found):4} {verdict}{names}", file=out)
    sys.exit(WRONG in types)


def try_type(
    model_type: str, folder: Path, overrides: Sequence[str], packed: bool
) -> tuple[str, str]:
    try:
        start = plain.save_tiny_model(model_type, folder / "start")
        with torch.no_grad():
            plain.load(start)(input_ids=torch.arange(8, 20)[None], use_cache=False).logits.sum()
    except Exception as error:  # our rules for shrinking a config don't suit every class
        return UNTRIED, one_line(error)
    try:
        run = api.run([*plain.overrides(start, packed), *overrides, f"run_dir={folder / 'run'}"])
        api.run(["task=export", f"checkpoint.load={run.run_dir}", f"export.out={folder / 'end'}"])
    except api.InputError as error:
        return REFUSED, " ".join(str(error).split())
    except Exception as error:
        return FAILS, one_line(error)
    rows = [row for row in run.metrics if "train/loss" in row]
    try:
        difference = plain.largest_difference(rows, folder / "end", start, packed)
    except Exception as error:  # the export may not load, or the class not train by itself
        return WRONG, one_line(error)
    return MATCHES if difference <= TOLERANCE else WRONG, f"{difference:.1e}"


if __name__ == "__main__":
    main()
