"""Preparing `objective.teacher` before the ranks start: downloading it, and checking it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import InputError
from runner.job.selection import source_for_model
from runner.resolve.sources import source_of
from runner.resolve.stored import TEACHER, has_teacher
from runner.resolve.teacher import naming_the_teacher, teacher_of
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import LockstepCheckpoint

if TYPE_CHECKING:
    from runner.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class PreparedTeacher:
    config: Config
    source: WeightSource
    shared_ids: int  # how many ids, from 0 on, it has in common with the student
    fingerprint: str | None  # of its weights, if they must be those that the run has learned from

    def check_fingerprint(self, found: str) -> None:
        if self.fingerprint not in (None, found):
            raise InputError(
                "it isn't the teacher that this run has learned from: the fingerprint of its "
                f"weights is {found}, not {self.fingerprint}. Set {TEACHER} to where that one is "
                "now, or go on with this one in a new run_dir, by checkpoint.branch"
            )


def fetch_teacher(
    student: Config, tokenizer: "Tokenizer | None"
) -> "tuple[Config, WeightSource, Tokenizer | None]":
    """Its config, its downloaded weights and its own tokenizer. This doesn't import torch."""
    config = teacher_of(student)
    assert config is not None
    with naming_the_teacher(student):
        source = source_of(config)
        assert source is not None
        own, _ = source.tokenizer(config)
        if own and tokenizer and (problem := _other_ids(own, tokenizer)):
            raise InputError(f"{problem}. Both need the same token ids, as a family's models have")
        return config, source.fetched(config), own


def prepare_teacher(
    request: Request, student: Config, tokenizer: "Tokenizer", origin: LockstepCheckpoint | None
) -> PreparedTeacher | None:
    """`student` is the config of `request`'s job, which has `tokenizer` and starts at `origin`."""
    from runner.assembly import get_model
    from runner.distributed.mesh import Mesh

    if not has_teacher(student):
        return None
    config, source, own = fetch_teacher(student, tokenizer)
    with naming_the_teacher(student):
        config = source.completed(config, own or tokenizer, None)
        get_model(config, Mesh(config.parallel, device="meta"), inference=True)
        source = source_for_model(source, config)
    shared = min(config.model.vocabulary, student.model.vocabulary)
    if own and own.vocab_size > tokenizer.vocab_size:  # the student has padding in their place
        shared = min(shared, tokenizer.vocab_size)
    fingerprint = None
    if origin and (origin.is_resumed(student) or TEACHER in request.inherited):
        fingerprint = origin.peek().manifest.state.get("teacher")
    return PreparedTeacher(config, source, shared, fingerprint)


def _other_ids(teacher: "Tokenizer", student: "Tokenizer") -> str | None:
    """The teacher's tokenizer may have further tokens, and may end a text with another one."""
    if teacher.definition == student.definition:
        return None
    for token in range(student.vocab_size):
        if teacher.token_bytes(token) != student.token_bytes(token):
            theirs = repr(teacher.token_text(token)) if token < teacher.vocab_size else "nothing"
            return (
                f"the id {token} stands for {theirs} in its tokenizer, but for "
                f"{student.token_text(token)!r} in the student's"
            )
    return None
