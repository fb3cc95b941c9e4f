"""What a job needs before it starts: its downloads, and its data as tokens."""

import hashlib

from runner.config.request import Request
from runner.job.prepare import fetch
from runner.job.selection import source_of


def inputs_key(request: Request) -> str:
    """Equal for requests that need the same downloads and tokens."""
    config, source = request.config, source_of(request.config)
    data = config.data.model_dump(exclude={"seq_len", "split", "skip", "seed", "weights", "phases"})
    inputs = (data, source and source.path, request.config.purpose.reads_data)
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:12]


def fetch_inputs(request: Request) -> bool:
    """Download what the job will need. Returns whether its data has yet to be tokenized."""
    from runner.data.preprocessing.corpus import choose_tokenizer, is_prepared

    if request.config.launcher.dry_run and request.config.model.pretrained:
        return False  # not worth downloading its weights to find out
    data, tokenizer = request.config.data, fetch(request)
    if request.config.purpose.reads_data:
        return not is_prepared(data, tokenizer)
    if tokenizer is None and data.tokenizer != "char":  # which would read all of the data
        choose_tokenizer(data)
    return False


def tokenize(request: Request) -> None:
    from runner.data.preprocessing.corpus import prepare_corpus

    config = request.config
    workers = config.prepare.workers or config.launcher.prepare_cpus
    prepare_corpus(config.data, fetch(request), workers)
