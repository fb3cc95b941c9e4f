"""The `objective.*` keys. `docs/post-training.md` explains them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from runner.config.checkpoint import Paths
from runner.config.data import Holds
from runner.config.section import (
    CODE,
    FREE,
    INHERIT,
    LITERAL,
    MATCH,
    AskedAndSaved,
    Inherits,
    Needs,
    NonNegative,
    Section,
    key,
)
from runner.config.task import Purpose

Name = Literal["lm", "dpo", "distill", "grpo"]

HOLDS: dict[Name, Holds] = {"dpo": "preferences", "grpo": "prompts"}
DPO_BETA = 0.1
COMPLETION_TOKENS = 256

HAS_LOSS = Needs(
    "task=train or eval",
    lambda c: c.purpose.reads_data or c.purpose in (Purpose.ESTIMATE, Purpose.TOKENIZE),
)
COMPUTES_LOSS = Needs("task=train or eval", lambda c: c.purpose.runs_model and HAS_LOSS.is_met(c))
NEXT_TOKEN_LOSS = Needs(
    "objective=lm without objective.provider",
    lambda c: c.objective.name == "lm" and not c.objective.provider,
)


def needs_objective(*names: Name) -> Needs:
    return Needs(f"objective={' or '.join(names)}", lambda c: c.objective.name in names)


def completion_tokens(config: Any) -> int:
    """The most tokens in a completion of GRPO, which leaves a small model room for the prompt."""
    return int(config.generate.max_tokens or min(COMPLETION_TOKENS, _positions(config) // 2))


def _positions(config: Any) -> int:
    return int(config.model.max_positions or config.data.seq_len)


def keeps_objective(both: AskedAndSaved) -> bool:
    """An objective goes with its data, so an evaluation on other data doesn't inherit it."""
    if not HAS_LOSS.is_met(both.config):
        return False
    if both.is_given("objective.name"):
        return not both.is_changed("objective.name")
    return not (both.config.purpose is Purpose.EVALUATE and both.is_changed("data.path"))


OF_THE_OBJECTIVE = Inherits((INHERIT, INHERIT, FREE, INHERIT, FREE), keeps_objective)
OF_NO_OTHER = Inherits(FREE)


class ObjectiveConfig(Section):
    name: Name = key(
        "lm",
        "Set by objective=NAME. lm predicts the next token, dpo learns from preferences, distill "
        "from a teacher's probabilities, and grpo from rewards",
        Inherits((MATCH, FREE, FREE, FREE, FREE), lambda both: both.is_changed("objective.name")),
    )
    beta: NonNegative | None = key(
        None,
        f"DPO's β, by default {DPO_BETA}. For GRPO the weight of the KL divergence from the "
        "starting weights, by default 0",
        needs_objective("dpo", "grpo"),
    )
    teacher: Paths | None = key(
        None,
        "The model to distil: anything that model.pretrained or checkpoint.load takes",
        LITERAL,
        needs_objective("distill"),
    )
    reward: str | None = key(
        None,
        "Your own function of a completion and its record, as file.py:name. By default 1 for an "
        "exact match with the record's answer, and otherwise 0",
        CODE,
        needs_objective("grpo"),
        COMPUTES_LOSS,
    )
    group_size: Annotated[int, Field(ge=2)] = key(
        8,
        "Completions for each prompt. train.global_batch counts completions",
        Inherits(
            (MATCH, MATCH, FREE, INHERIT, FREE),
            keeps_objective,
            "{asked}, but {stored} has {saved}, which decides the order of the prompts; {fix}, or "
            "start a new run from its weights with checkpoint.load",
        ),
        needs_objective("grpo"),
    )
    provider: str | None = key(
        None,
        "Your own subclass of api.Objective, api.DPO or api.GRPO, as file.py:name. It replaces "
        "the loss of objective=lm, dpo or grpo",
        CODE,
        needs_objective("lm", "dpo", "grpo"),
        COMPUTES_LOSS,
    )
    options: dict[str, Any] = key(
        {},
        "Free keys for your own objective",
        Needs("objective.provider", lambda c: c.objective.provider),
    )

    @property
    def holds(self) -> Holds:
        """What the records of its data are."""
        return HOLDS.get(self.name, "documents")

    @property
    def sequences(self) -> int:
        """In one sample."""
        return 2 if self.holds == "preferences" else 1
