"""Comparing a resumed run's config, data and code with what its checkpoint recorded."""

import hashlib
import logging
import math
import platform
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path, PurePath

import runner
from runner.checkpoint.manifest import Manifest
from runner.config import keys
from runner.config.migrations import (
    earlier_tokens_advice,
    had_old_value,
    ignored_optimizer_settings,
    upgraded,
)
from runner.config.references import file_to_read
from runner.config.schema import Config
from runner.config.timeline import seq_lens
from runner.data.blending import skip_problems
from runner.errors import InputError
from runner.job.prepare import Job
from runner.train.benchmarks.base import Benchmark

log = logging.getLogger(__name__)

# With the data itself, these determine the sample at each index.
SAMPLE_KEYS = ("data.seq_len", "data.split", "data.packing", "data.long_records")
UNREMARKABLE = ("run_dir", "device", "train.stop_at", "from_machine", "from_environment")


def check_continuation(job: Job, benchmarks: Sequence[Benchmark]) -> None:
    """Log what differs from the saved run, and refuse what would corrupt it."""
    if job.origin is None or not job.origin.whole_state:
        return
    checkpoint = job.origin.peek()
    saved, now = checkpoint.manifest, keys.values(job.config)
    if problems := list(_resume_problems(job, benchmarks, saved)):
        raise InputError.listing([f"{checkpoint.folder}: {problem}" for problem in problems])
    if job.config.data.valid and had_old_value("data.preprocessing_version", saved.config):
        log.warning("data.valid was read by the rules of Lockstep 0.1.0, so its loss may jump here")
    before = saved.config | saved.code
    for key, value in (now | code_versions(job.config)).items():
        if before.get(key, value) != value and key not in UNREMARKABLE:
            log.info(
                "changed since the checkpoint: %s, was %s",
                keys.spell(key, value),
                keys.spell("", before[key])[1:],
            )


def held_out_fingerprints(job: Job, benchmarks: Sequence[Benchmark]) -> dict[str, str]:
    """A digest of each set that the run is scored on, by what messages call it."""
    return job.data.valid_fingerprints | {each.key: each.fingerprint for each in benchmarks}


def code_versions(config: Config) -> dict[str, str]:
    """Versions, and digests of our source and the user's, so that a resume can say what changed."""
    package = Path(runner.__file__).parent
    # In a checkout `models` is a symbolic link, which `rglob` doesn't follow.
    source = sorted({*package.rglob("*.py"), *(package / "models").rglob("*.py")})
    versions = {
        "lockstep": runner.__version__,
        "lockstep source": _digest(source),
        "torch": version("torch"),
        "python": platform.python_version(),
    }
    for key, references in keys.naming_code(keys.values(config)).items():
        sources = (reference.rpartition(":")[0] for reference in references)
        files = (file_to_read(source) for source in sources if source.endswith(".py"))
        if found := [file for file in files if file.is_file()]:
            versions[f"{key} source"] = _digest(found)
    return versions


def _resume_problems(job: Job, benchmarks: Sequence[Benchmark], saved: Manifest) -> Iterator[str]:
    config, now = job.config, keys.values(job.config)
    optimizers = [
        str(name).rpartition(":")[2] for name in (saved.config["optim.name"], config.optim.name)
    ]
    if optimizers[0] != optimizers[1]:
        yield (
            f"its optimizer state is {optimizers[0]}'s, but optim.name={config.optim.name}; use "
            "that, or start a new run from its weights with checkpoint.load"
        )
    yield from ignored_optimizer_settings(saved.config, config)
    before = upgraded(saved.config)
    phases = before["data.phases"]
    if config.checkpoint.allow_data_change:
        lengths = [saved.config["data.seq_len"], *filter(None, (p["seq_len"] for p in phases))]
        if (phases or config.data.phases) and math.lcm(*lengths) != math.lcm(*seq_lens(config)):
            log.warning(
                "the order of the data depends on the run's sequence lengths, so after this change "
                "the run may repeat text that it has seen"
            )
        return
    consumed = saved.state["progress"]["samples"]
    yield from skip_problems(saved.config["data.skip"], config.data.skip, consumed)
    for key in ("data.weights", "data.phases"):
        if before[key] != now[key]:
            yield (
                f"{keys.spell(key, now[key])} was {keys.spell(key, before[key])}. Undo that, or "
                "set checkpoint.allow_data_change=true to train with the new value from here on"
            )
    for name, fingerprint in held_out_fingerprints(job, benchmarks).items():
        if saved.state["valid_data"].get(name, fingerprint) != fingerprint:
            yield (
                f"the content of {name} is different, so its curve would continue on "
                "other data. Undo that, or set checkpoint.allow_data_change=true"
            )
    changed = [
        f"{keys.spell(key, now[key])} was {keys.spell(key, before[key])}"
        for key in SAMPLE_KEYS
        if before[key] != now[key]
    ]
    providers = config.data.provider, saved.config["data.provider"]
    if len({PurePath(str(name)).name for name in providers}) > 1:  # its file may have moved
        changed.append(" was ".join(keys.spell("data.provider", name) for name in providers))
    seeds = saved.config["data.seed"], saved.config["seed"]
    if (seed := next(seed for seed in seeds if seed is not None)) != config.data_seed:
        changed.append(f"the data's seed (data.seed, or else seed) was {seed}")
    advice = ""
    if saved.data != job.data.fingerprint:
        cause, advice = "the content of data.path is different", earlier_tokens_advice(saved.config)
        if job.data.has_conversations and "data.chat_drop" not in saved.config:  # up to 0.2.0
            cause += ", or its conversations are now rendered as the model would generate them"
        changed.append(cause)
    if changed:
        yield (
            f"the data has changed ({'; '.join(changed)}), so samples would be repeated or missed. "
            f"Undo that, or set checkpoint.allow_data_change=true{advice}"
        )


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
