"""`task=prepare`: tokenize ahead of time, into the cache or to a prefix of the user's choice."""

import logging
from collections.abc import Iterator
from pathlib import Path

from runner.config.request import Request
from runner.config.task import Purpose
from runner.files import output_problems
from runner.job.prepare import fetch
from runner.tasks import Task

log = logging.getLogger(__name__)


def problems(request: Request) -> Iterator[str]:
    data, out = request.config.data, request.config.prepare.out
    yield from data.problems()
    if out is None:
        return
    prefix = _prefix(out)
    if out.endswith("/") or not prefix.name:
        yield f"prepare.out={out} is a folder; add the files' name, as in {Path(out, 'corpus')}"
    elif not Path(f"{prefix}.meta").exists() and any(
        Path(f"{prefix}{suffix}").exists() for suffix in (".bin", ".idx")
    ):
        yield f"prepare.out={out} would replace files that another tool wrote; choose another name"
    else:
        yield from output_problems("prepare.out", f"{prefix}.bin")
    if data.weights is not None and len(data.paths) > 1:
        yield (
            "prepare.out joins all of data.path, so data.weights would be lost; "
            "prepare each path on its own, or leave prepare.out out to fill the cache"
        )


def main(request: Request) -> None:
    from runner.data.preprocessing.cache import TokenCache
    from runner.data.preprocessing.corpus import check_named_fields, prepare_corpus, prepare_prefix

    data, prepare, tokenizer = request.config.data, request.config.prepare, fetch(request)
    check_named_fields(data, request.is_given)
    if prepare.out is None:
        corpus = prepare_corpus(data, tokenizer, prepare.workers)
        sources = corpus.every_source
        ending = f"the tokens are in the cache, {TokenCache.of(data).folder}"
    else:
        prefix = _prefix(prepare.out)
        sources = [prepare_prefix(data, prefix, tokenizer, prepare.workers)]
        ending = (
            f"{prefix}.bin and .idx are ready; "
            f"train with data.path={prefix} data.tokenizer={data.tokenizer}"
        )
    for source in sources:
        tokens, documents = source.summary.tokens, source.summary.documents
        log.info("%s: %s tokens in %s document(s)", source.name, f"{tokens:,}", f"{documents:,}")
    log.info("%s", ending)


def _prefix(out: str) -> Path:
    return Path(out.removesuffix(".bin").removesuffix(".idx")).expanduser()


TASK = Task(main, problems, Purpose.TOKENIZE, output_key="prepare.out")
