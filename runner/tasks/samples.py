"""`task=samples`: what one training step read, as text."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.config import keys
from runner.config.parallel import ParallelConfig
from runner.config.request import Request
from runner.config.rules import timeline_problems
from runner.config.task import Purpose
from runner.config.timeline import Progress, Timeline
from runner.data.blending import merged, sample_numbers
from runner.data.datasets import build_datasets
from runner.data.iterators import sample_counts
from runner.data.preprocessing.preference_records import SIDES
from runner.data.sample import Sample
from runner.errors import InputError
from runner.job.prepare import prepare_job
from runner.tasks import Task
from runner.tokenizers.tokenizer import Tokenizer
from runner.tracking.metrics import read_metrics

log = logging.getLogger(__name__)

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def problems(request: Request) -> Iterator[str]:
    yield from request.config.data.problems()
    yield from timeline_problems(request.config)
    if not request.config.data.split[0]:
        yield "data.split leaves no training samples to show; make its first share more than zero"


def main(request: Request) -> None:
    from runner.train.data import TrainingData
    from runner.train.state import saved_progress

    job = prepare_job(request.replace({"parallel": ParallelConfig().model_dump()}))
    config, step, run_dir = job.config, job.config.samples.step, Path(job.config.run_dir)
    consumed, data = Progress(), TrainingData(config, job.data)
    if job.origin is not None:
        checkpoint = job.origin.peek()
        run_dir = checkpoint.folder.resolve().parent.parent
        if checkpoint.manifest.data != job.data.fingerprint:
            _check_other_data(request, checkpoint.folder)
        elif "progress" in checkpoint.manifest.state:
            consumed = saved_progress(checkpoint, config)
            data.restore(checkpoint)
    positions = _positions(Timeline(config), consumed, run_dir, step)
    numbers = sample_numbers(positions, config.data.skip)
    counts = sample_counts(config, Progress())
    counts = counts._replace(train=max(counts.train, numbers[-1] + 1))
    dataset = build_datasets(config, job.data, counts, data.mixtures, data.format).train
    assert dataset is not None
    as_text = _records_as_text if config.data.packing == "records" else _as_text
    as_text = {"preferences": _pair_as_text, "prompts": _prompt_as_text}.get(
        config.data.holds, as_text
    )
    for number in numbers:
        text = as_text(dataset[number % len(dataset)], job.tokenizer)
        log.info("=== sample %d ===\n%s", number, CONTROL.sub(lambda c: ascii(c[0])[1:-1], text))
    skip = merged([*config.data.skip, (numbers[0], numbers[-1] + 1)])
    log.info("=== step %d has %d samples. To leave them out:", step, len(numbers))
    log.info("'%s'", keys.spell("data.skip", skip))


def _check_other_data(request: Request, checkpoint: Path) -> None:
    """Samples of other data would pass for the run's own, unless the user asked for them."""
    if not request.is_given("data") and not request.config.checkpoint.allow_data_change:
        raise InputError(
            f"the data has changed since {checkpoint} was trained on it, so its samples can't be "
            "shown; give data.path to see those of the data as it is now"
        )
    log.warning("this is not the data that %s was trained on", checkpoint)


def _positions(timeline: Timeline, saved: Progress, run_dir: Path, step: int) -> range:
    """The step's sample positions: from the metrics if logged, as the batch size may change."""
    consumed = {0: 0} | {row["step"]: row["samples"] for row in read_metrics(run_dir)}
    start = saved if saved.step < step else Progress()
    planned = next(timeline.batch_ranges(timeline.after(start, step - 1 - start.step)))
    if step not in consumed:
        return planned
    # The first step of a branch has no row before it.
    return range(consumed.get(step - 1, max(consumed[step] - len(planned), 0)), consumed[step])


def _as_text(sample: Sample, tokenizer: Tokenizer) -> str:
    """One text where each label is the next token, and otherwise the input and the target."""
    if "tokens" not in sample:  # for a model.objective
        return "\n".join(f"{name}: {v}" for name, v in sample.items() if name != "loss_mask")
    tokens, labels = sample["tokens"], sample["labels"]
    if "f" in (tokens.dtype.kind, labels.dtype.kind):  # a provider's values, which aren't ids
        return f"{tokens}\n--- learns ---\n{labels}"
    if tokens[1:].tolist() == labels[:-1].tolist() and labels[-1] >= 0:
        return _decode([*tokens, labels[-1]], tokenizer)
    if "attention_mask" in sample:
        tokens = tokens[sample["attention_mask"].astype(bool)]
    return (
        f"{_decode(tokens, tokenizer)}\n--- learns ---\n{_decode(labels[labels >= 0], tokenizer)}"
    )


def _records_as_text(sample: Sample, tokenizer: Tokenizer) -> str:
    """Each record's text, and then each run of tokens that is learned, such as a turn."""
    tokens, labels, documents = sample["tokens"], sample["labels"], sample["documents"]
    lines = []
    for number in range(documents[-1] + 1):
        ids = tokens[in_record := documents == number]
        if (labels[in_record] >= 0).any():
            lines += [f"--- record of {len(ids):,} tokens ---", _decode(ids, tokenizer)]
        else:
            lines += [f"--- {len(ids):,} tokens of padding ---"]
    runs = itertools.groupby(labels, lambda label: label >= 0)
    learned = (_decode(run, tokenizer) for is_learned, run in runs if is_learned)
    return "\n".join([*lines, "--- learns ---", *learned])


def _pair_as_text(sample: Sample, tokenizer: Tokenizer) -> str:
    lines = []
    for side, tokens, labels in zip(SIDES, sample["tokens"], sample["labels"], strict=True):
        whole = _decode(tokens[: (labels >= 0).nonzero()[0][-1] + 2], tokenizer)
        lines += [
            f"--- {side} ---",
            whole,
            "--- learns ---",
            _decode(labels[labels >= 0], tokenizer),
        ]
    return "\n".join(lines)


def _prompt_as_text(sample: Sample, tokenizer: Tokenizer) -> str:
    prompt = sample["prompts"].item()
    return f"{_decode(prompt.ids, tokenizer)}\n--- its record ---\n{prompt.record}"


def _decode(ids: Iterable[int], tokenizer: Tokenizer) -> str:
    """Ids that the tokenizer lacks are shown as numbers."""
    runs = itertools.groupby(ids, lambda token: token < tokenizer.vocab_size)
    return "".join(
        tokenizer.decode(run, special=True) if known else "".join(f"<{token}>" for token in run)
        for known, run in runs
    )


TASK = Task(main, problems, Purpose.REPLAY)
