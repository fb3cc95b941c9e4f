"""Config keys that are inherited from a model of Hugging Face's or Megatron-LM's."""

from runner.checkpoint.hub import open_pretrained, pretrained_model
from runner.config.declarations import keys_with
from runner.config.model import ModelConfig
from runner.config.request import Request
from runner.config.section import CODE
from runner.data.tokenizers.repository import without_revision
from runner.job.conflicts import conflict, differences, is_typed, no_ema, two_sources
from runner.job.sources.megatron import Megatron


def from_pretrained(request: Request, source: str) -> tuple[Request, list[str]]:
    from runner.data.tokenizers.files import fetch_tokenizer

    with open_pretrained(source) as repository:
        model = pretrained_model(repository)
        if request.was_typed("data.tokenizer"):
            own_tokenizer = request.config.data.tokenizer in (source, without_revision(source))
        else:
            own_tokenizer = fetch_tokenizer(repository) is not None
    request, conflicts = _with_model(request, model, f"model.pretrained={source}")
    changes = {"model.pretrained": repository.name}
    if own_tokenizer:
        changes["data.tokenizer"] = repository.name
    return request.replace(changes), conflicts


def from_megatron(request: Request, source: Megatron) -> tuple[Request, list[str]]:
    config, model = request.config, source.model()
    if request.was_typed("model.vocab_size") and (size := config.model.vocab_size):
        model = model.model_copy(update={"vocab_size": min(size, model.vocabulary)})  # less padding
    request, conflicts = _with_model(request, model, str(source.folder))
    if not request.was_typed("data.tokenizer") and config.data.tokenizer in ("byte", "char"):
        conflicts.append(source.missing_tokenizer())
    if config.checkpoint.weights == "ema":
        conflicts.append(no_ema(source.folder))
    if config.model.pretrained is not None and request.was_typed("model.pretrained"):
        conflicts.append(two_sources(source.key))
    return request.replace({"model.pretrained": None}), conflicts


def _with_model(request: Request, model: ModelConfig, source: str) -> tuple[Request, list[str]]:
    """The request with the architecture of another library's `model`, and the conflicts."""
    users_own = {*keys_with(CODE, ModelConfig, "model."), "model.options"}
    inherited = {key: value for key, value in model.architecture().items() if key not in users_own}
    changes = differences(request, inherited)
    conflicts = [
        conflict(request, key, value, source, "leave the key out")
        for key, value in changes.items()
        if is_typed(request, key)
    ]
    if not request.was_typed("data.seq_len"):
        changes["data.seq_len"] = min(request.config.data.seq_len, model.positions)
    return request.replace(changes), conflicts
