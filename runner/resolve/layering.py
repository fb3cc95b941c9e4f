"""Layering stored values between the defaults and what the user gave. It reads no file.

From weakest to strongest, a value comes from the schema's default, from what is stored, from a
preset, and from the command line. Hydra has already merged all but the second. For example:

    stored    optim.lr=1e-5  ema.decay=0.9  parallel.tp=2  model.layers=2
    command   run_dir=RUN  ema.decay=0.99  parallel.dp=2
    resolved  optim.lr=1e-5  ema.decay=0.99  parallel.tp=1  parallel.dp=2  model.layers=2

The learning rate is inherited and the decay is given. The layout is one choice, so giving a part
of it drops the rest. The layers must match, so `model.layers=4` would have been refused.

`TABLE` has the rule for each scope. A key may declare exceptions (`config/section.py`).

A stored value that names code or becomes shell text is never inherited, so that a stranger's
checkpoint runs nothing. If the command would use it, the user has to set that key again.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from runner.config import keys
from runner.config.batches import micro_batch_sizes
from runner.config.model import SWAPPABLE
from runner.config.parallel import DP
from runner.config.references import references_in
from runner.config.replicas import dp_unit
from runner.config.request import Request
from runner.config.section import (
    FREE,
    INHERIT,
    MATCH,
    Automatic,
    Declaration,
    Implies,
    Inherits,
    Row,
    Rule,
    Scope,
    Trait,
    Use,
    Values,
)
from runner.config.task import Purpose
from runner.config.timeline import LENGTHS, phase_configs
from runner.errors import InputError, first_invalid

# fmt: off
TABLE: dict[Scope, Row] = {
    #                    RESUME   BRANCH   FINE_TUNE EVALUATE IMPORT
    Scope.ARCHITECTURE: (MATCH,   MATCH,   MATCH,    MATCH,   MATCH),
    Scope.SOURCE:       (MATCH,   FREE,    FREE,     FREE,    FREE),
    Scope.FRAMING:      (INHERIT, INHERIT, FREE,     INHERIT, INHERIT),
    Scope.CORPUS:       (INHERIT, INHERIT, FREE,     INHERIT, INHERIT),
    Scope.TRAINING:     (INHERIT, INHERIT, FREE,     FREE,    INHERIT),
    Scope.LAYOUT:       (INHERIT, FREE,    FREE,     FREE,    FREE),
    Scope.LAUNCH:       (INHERIT, FREE,    FREE,     FREE,    FREE),
    Scope.COMMAND:      (FREE,    FREE,    FREE,     FREE,    FREE),
}
# fmt: on

# Each is one choice that several keys spell. Giving one of its keys drops the stored others.
CHOICES = (LENGTHS, ("train.micro_batch", "train.micro_batch_tokens"), keys.in_scope(Scope.LAYOUT))


@dataclass(frozen=True)
class StoredSettings:
    """What a source of weights says about config keys."""

    name: str  # for messages
    use: Use
    values: Values


def resolve(request: Request, layers: Sequence[StoredSettings]) -> tuple[Request, list[str]]:
    """The request with all that it inherits, and its conflicts. Earlier `layers` beat later."""
    problems: list[str] = []
    decided = set(request.inherited)
    for stored in layers:
        request, found = _Layering(request, stored).result(decided)
        problems += found
        decided |= stored.values.keys()
    if request.config.has_auto_dp:
        request = request.replace({DP: dp_unit(request.config)})
    return _with_fitting_batches(_with_all_of_the_data(request)), problems


class _Layering:
    """One stored config under one request. The keys' declarations see it as `AskedAndSaved`."""

    def __init__(self, request: Request, stored: StoredSettings) -> None:
        self.request, self.config = request, request.config
        self.stored, self.use, self.saved = stored, stored.use, stored.values
        self.asked: Values = keys.values(request.config)
        self.chosen = set(self.saved.get("from_machine", ()))
        # A default leaves its key to the machine again, except that of dp: there auto is inherited.
        self.dropped = {*self._superseded(), *self.chosen - {DP}}

    def result(self, decided: set[str]) -> tuple[Request, list[str]]:
        taken: dict[str, Any] = {}
        withheld: list[Declaration] = []
        problems = []
        for name, key in keys.DECLARED.items():
            if name not in self.saved or name in decided:
                continue
            if (rule := self._rule(key)) is FREE:
                continue
            saved, asked = self.saved[name], self.asked[name]
            if not self.is_given(name):
                if _would_run(key, saved):
                    withheld.append(key)
                else:
                    taken[name] = saved
                continue
            if key.is_open and name not in self.request.typed and Trait.SHELL not in key.traits:
                taken[name] = asked = saved | asked  # `data.valid.b=...` keeps the stored `a`
            if _is_pinned_as(asked, saved):
                taken[name] = saved
            elif rule is MATCH and not _same(key, asked, saved):
                problems.append(self._conflict(key))
        request = self._with(taken)
        needed = [key for key in withheld if _is_used(key, request)]
        return request, [*problems, *map(self._needs_trust, needed)]

    def is_given(self, name: str) -> bool:
        facts = keys.DECLARED[name].facts_of(Automatic)
        automatic = (fact.value for fact in facts if fact.when(self))
        return self.request.is_given(name) and self.asked[name] not in automatic

    def was_typed(self, name: str) -> bool:
        return self.request.was_typed(name)

    def is_changed(self, name: str) -> bool:
        return self.is_given(name) and self.asked[name] != self.saved.get(name)

    def _inherits(self, key: Declaration) -> Inherits:
        own = (fact for fact in key.facts_of(Inherits) if fact.when(self))
        return next(own, None) or Inherits(TABLE[key.scope])

    def _rule(self, key: Declaration) -> Rule:
        row = FREE if key.name in self.dropped else self._inherits(key).row
        return row if isinstance(row, Rule) else row[list(Use).index(self.use)]

    def _superseded(self) -> Iterator[str]:
        """The stored keys that lose their meaning through what the user gave."""
        for choice in CHOICES:
            if any(map(self.is_given, choice)):
                yield from (name for name in choice if not self.is_given(name))
        if self.is_changed("launcher.name"):
            yield from (name for name in self.saved if name.startswith("launcher."))
        if not self.is_changed("data.path"):
            return
        if self.use is Use.EVALUATE:
            yield from keys.in_scope(Scope.CORPUS)
        elif len(self.saved.get("data.weights") or ()) != len(self.config.data.paths):
            yield "data.weights"
        if self.use is not Use.RESUME and self.saved.get("data.packing") == "stream":
            yield "data.packing"  # which other plain text gets anyway, and conversations must not

    def _with(self, taken: Values) -> Request:
        """The request with the `taken` values, and with the defaults that follow from them."""
        request, changes = self.request, dict(taken)
        inherited = {name for name in taken if not self.is_given(name)}
        if inherited & set(LENGTHS):  # the request has the default length
            changes = dict.fromkeys(LENGTHS) | changes
        changes["from_environment"] = request.config.from_environment | self._expressions(taken)
        values = {**self.asked, **changes}
        if "data.seq_len" not in inherited and not request.is_set("data.seq_len"):
            limit = values["model.max_positions"] or math.inf
            changes["data.seq_len"] = min(values["data.seq_len"], limit)
        for fact in (fact for key in keys.DECLARED.values() for fact in key.facts_of(Implies)):
            changes |= fact.changes(self, values)
        try:
            request = request.replace(changes)
        except ValidationError as error:
            name, _, reason = first_invalid(error)
            raise InputError(f"{self.stored.name} has an invalid {name}: {reason}") from error
        if DP in inherited:
            request = request.with_auto_dp(DP in self.chosen)
        return replace(request, inherited=request.inherited | inherited)

    def _expressions(self, taken: Values) -> dict[str, str]:
        """Those of the taken values that came from the environment."""
        saved: dict[str, str] = self.saved.get("from_environment", {})
        return {
            entry: expression
            for entry, expression in saved.items()
            if keys.key_and_entry(entry)[0] in taken and not self.request.is_given(entry)
        }

    def _conflict(self, key: Declaration) -> str:
        name, is_resume = key.name, self.use is Use.RESUME
        asked, saved = keys.spell(name, self.asked[name]), keys.spell(name, self.saved[name])
        if not self.request.was_typed(name):
            asked += " (from a preset)"
            fix = f"add {saved} to the command, or leave the preset out"
        else:
            fix = "leave the key out"
        if message := self._inherits(key).conflict:
            return message.format(asked=asked, stored=self.stored.name, saved=saved, fix=fix)
        if key.scope is Scope.SOURCE:
            return (
                f"{asked}, but run_dir has checkpoints of a run that started with {saved}; to "
                f"start from other weights choose a new run_dir, and to resume {fix}"
            )
        if is_resume:
            fix += ", or choose a new run_dir"
        elif SWAPPABLE in key.facts and self.use is not Use.BRANCH:
            fix += (
                ". To change the model on these weights, start a new run, and name what it adds in "
                "model.new_parameters"
            )
        return f"{asked}, but {self.stored.name} has {saved}; {fix}"

    def _needs_trust(self, key: Declaration) -> str:
        message = (
            f"{self.stored.name} was made with {keys.spell(key.name, self.saved[key.name])}, and "
            "code that a checkpoint names is never run; if you trust it, set that key yourself"
        )
        if self._rule(key) is MATCH or key.name == "optim.name":
            return message
        return f"{message}, or else set {keys.spell(key.name, key.default)} to go without"


def _would_run(key: Declaration, value: Any) -> bool:
    if Trait.SHELL in key.traits:
        return bool(value)
    references = references_in(value) if Trait.CODE in key.traits else []
    return any(not reference.startswith("torch.optim:") for reference in references)


def _is_used(key: Declaration, request: Request) -> bool:
    if key.scope is Scope.CORPUS and not request.config.purpose.reads_data:
        return False
    return all(need.is_met(request.config) for need in key.needs)


def _same(key: Declaration, asked: Any, saved: Any) -> bool:
    """Code is compared by its name alone, as a job's snapshot moves the file."""
    if Trait.CODE in key.traits and asked and saved:
        return bool(asked.rpartition(":")[2] == saved.rpartition(":")[2])
    return bool(asked == saved)


def _is_pinned_as(asked: Any, saved: Any) -> bool:
    """Whether `saved` is the ID@COMMIT that the hub id `asked`, or a branch of it, resolved to."""
    pinned = isinstance(saved, str) and re.fullmatch(r"(.+)@[0-9a-f]{40}", saved)
    if not pinned or not isinstance(asked, str) or re.search(r"@[0-9a-f]{40}$", asked):
        return False
    return asked.partition("@")[0] == pinned[1]


def _with_all_of_the_data(request: Request) -> Request:
    """Data that is named for an evaluation has no training share to set aside."""
    config, purpose = request.config, request.config.purpose
    is_named = request.is_given("data.path") and config.data.paths and not config.data.provider
    if not (purpose is Purpose.EVALUATE and is_named) or request.is_set("data.split"):
        return request
    defaults = {
        "data.split": [0, 1, 0] if config.eval.split == "valid" else [0, 0, 1],
        "data.score_tail": True,
        "eval.batches": None,
    }
    return request.replace({key: v for key, v in defaults.items() if not request.is_given(key)})


def _with_fitting_batches(request: Request) -> Request:
    """An inherited size that doesn't change the result gives way to the layout."""

    def fits() -> bool:
        """It must also give the ranks equal shares, if another size would."""
        size, dp = request.config.train.micro_batch, request.config.parallel.dp
        phases = phase_configs(request.config)
        return all(size in micro_batch_sizes(phase.train, dp) for phase in phases)

    is_fixed = request.config.train.exact  # under which the micro-batch decides the bits
    if "train.micro_batch" in request.inherited and not is_fixed and not fits():
        request = request.replace({"train.micro_batch": None})
    trains = request.config.purpose.reads_training_batches
    if "train.global_batch" in request.inherited and not trains:
        train = request.config.train
        size = train.micro_batch or 1
        count = max(-(-train.global_batch // size), request.config.parallel.dp)
        request = request.replace({"train.global_batch": count * size})
    return request
