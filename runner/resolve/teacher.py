"""The config of `objective.teacher`: that of an evaluation of it, on its student's ranks and data.

its own        `model.*`, the source of its weights and its tokenizer, as they were stored
the student's  the layout, the precision, and how samples are made
"""

import contextlib
import math
from collections.abc import Iterator, Mapping

from runner.config import keys
from runner.config.exact import exact_problems, exact_slices
from runner.config.model import ModelConfig
from runner.config.request import Request
from runner.config.rules import model_problems
from runner.config.schema import Config
from runner.config.section import CODE, keys_with
from runner.config.task import Purpose
from runner.config.timeline import seq_lens
from runner.errors import InputError
from runner.resolve.sources import with_one_start
from runner.resolve.stored import TEACHER, has_teacher, inherit
from runner.weights.selection import key_that_takes, named_source
from runner.weights.sources.lockstep import origin_of

SOURCE_KEYS = ("model.pretrained", "checkpoint.load", "model.lora.adapter")


def teacher_of(student: Config) -> Config | None:
    """None if the command needs no teacher."""
    if not has_teacher(student):
        return None
    if (path := student.objective.teacher) is None:
        raise InputError(
            f"objective=distill needs {TEACHER}: a Hugging Face id or folder, a run or a checkpoint"
        )
    with naming_the_teacher(student):
        key = key_that_takes(path) if isinstance(path, str) else "checkpoint.load"
        asked = {key: path, "launcher.dry_run": student.launcher.dry_run}
        # Generation inherits the model and its tokenizer, and nothing of its data or objective.
        request = Request(Config().for_task("generate", Purpose.GENERATE))
        request = with_one_start(_giving(request, asked))
        request = _giving(request, _shared_code(student, request.config))
        resolved, problems = inherit(request)
        if not resolved.is_set("data.tokenizer"):  # it has none, as Megatron-LM's checkpoints
            named = {"data.tokenizer": student.data.tokenizer}
            resolved, problems = inherit(_giving(request, named))
        if problems:
            raise InputError.listing(problems)
        return beside(student, resolved.config)


def beside(student: Config, teacher: Config) -> Config:
    """`teacher` on the ranks and the samples of `student`."""
    slices, model = exact_slices(student), teacher.model
    taken = {name: getattr(student, name) for name in ("device", "parallel", "ddp", "precision")}
    changes = {
        "data": student.data.model_copy(update={"tokenizer": teacher.data.tokenizer}),
        "model.max_positions": model.max_positions or max(seq_lens(student)),
        "model.dropout": 0,
        "model.attention_dropout": 0,
        "model.lora.dropout": 0,
        "train.freeze": [],
        "train.exact": student.train.exact,
        "train.exact_max_tp": slices and math.gcd(slices, model.family.head_groups(model)),
    }
    return keys.replace(teacher, taken | changes).for_task("eval", Purpose.EVALUATE)


def teacher_problems(student: Config) -> Iterator[str]:
    """Why the teacher can't be found, or can't run beside this student."""
    try:
        teacher = teacher_of(student)
    except InputError as error:
        scores = student.purpose is Purpose.EVALUATE
        yield f"{error}{'. With objective=lm, task=eval needs no teacher' * scores}"
        return
    if teacher is None:
        return
    subject, model = keys.spell(TEACHER, student.objective.teacher), teacher.model
    if model.objective or student.model.objective:
        yield f"{subject} and its student must predict tokens, and so can't have model.objective"
    elif model.encoder_decoder != student.model.encoder_decoder:
        kinds = ["a decoder-only model", "an encoder-decoder model"]
        yield (
            f"{subject} is {kinds[model.encoder_decoder]} and the student "
            f"{kinds[not model.encoder_decoder]}, so they can't read the same samples"
        )
    elif student.data.seq_len > model.positions:
        yield (
            f"{subject} has {model.positions} positions, too few for data.seq_len="
            f"{student.data.seq_len}; try data.seq_len={model.positions}"
        )
    else:
        for problem in (*model_problems(teacher), *exact_problems(teacher)):
            yield f"{subject}, which has model keys of its own but the student's layout: {problem}"


@contextlib.contextmanager
def naming_the_teacher(student: Config) -> Iterator[None]:
    """Errors name the key that the user gave, and not the one that it stands for."""
    path = student.objective.teacher
    subject = keys.spell(TEACHER, path)
    try:
        yield
    except InputError as error:
        message = str(error)
        for key in SOURCE_KEYS:
            message = message.replace(keys.spell(key, path), subject)
        raise InputError(message if subject in message else f"{subject}: {message}") from error


def _giving(request: Request, values: Mapping[str, object]) -> Request:
    return Request(keys.replace(request.config, values), request.typed | set(values))


def _shared_code(student: Config, teacher: Config) -> dict[str, object]:
    """The user's code for the student's layers, where the teacher was made with such code too.

    It is all that the user has asked to run. `inherit` refuses a teacher that needs any other.
    """
    if not student.model.own_code or (source := named_source(teacher)) is None:
        return {}
    origin = origin_of(source)
    saved = origin.peek().manifest.config if origin else source.settings(teacher)
    code = {f"model.{key}": getattr(student.model, key) for key in keys_with(CODE, ModelConfig)}
    return {key: value for key, value in code.items() if value and saved.get(key)}
