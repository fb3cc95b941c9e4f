"""Config keys that are inherited from a model of Hugging Face's or Megatron-LM's."""

from runner.config.request import Request
from runner.data.tokenizers.repository import without_revision
from runner.job.conflicts import Values, conflict, differences, is_typed, no_ema, two_sources
from runner.job.sources.megatron import Megatron
from runner.job.sources.source import WeightSource


def from_pretrained(request: Request, source: WeightSource) -> tuple[Request, list[str]]:
    settings = source.settings(request.config)
    request, conflicts = _with_settings(request, settings, f"{source.key}={source.path}")
    changes = {"model.pretrained": settings.get("model.pretrained")}
    if request.config.data.tokenizer in (source.path, without_revision(source.path)):
        changes["data.tokenizer"] = settings["model.pretrained"]
    return request.replace(changes), conflicts


def from_megatron(request: Request, source: Megatron) -> tuple[Request, list[str]]:
    config = request.config
    request, conflicts = _with_settings(request, source.settings(config), str(source.folder))
    if not request.was_typed("data.tokenizer") and config.data.tokenizer in ("byte", "char"):
        conflicts.append(source.missing_tokenizer())
    if config.checkpoint.weights == "ema":
        conflicts.append(no_ema(source.folder))
    if config.model.pretrained is not None and request.was_typed("model.pretrained"):
        conflicts.append(two_sources(source.key))
    return request.replace({"model.pretrained": None}), conflicts


def _with_settings(request: Request, settings: Values, source: str) -> tuple[Request, list[str]]:
    architecture = request.config.model.architecture()
    changes = differences(request, {k: v for k, v in settings.items() if k in architecture})
    conflicts = [
        conflict(request, key, value, source, "leave the key out")
        for key, value in changes.items()
        if is_typed(request, key)
    ]
    changes |= {
        key: value
        for key, value in settings.items()
        if key not in architecture and not request.is_given(key)
    }
    if not request.was_typed("data.seq_len"):
        changes["data.seq_len"] = min(request.config.data.seq_len, settings["model.max_positions"])
    return request.replace(changes), conflicts
