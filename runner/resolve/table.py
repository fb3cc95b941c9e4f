"""What becomes of a stored value, by its key's scope and by what the command does with the run."""

from enum import Enum, auto

from runner.config.section import Scope


class Use(Enum):
    """What a command does with stored weights."""

    RESUME = auto()  # trains on in the run's own folder
    BRANCH = auto()  # takes the whole training state elsewhere, or replays the run's steps
    FINE_TUNE = auto()  # starts a new run from the weights
    EVALUATE = auto()  # scores, generates, serves or exports
    IMPORT = auto()  # any of the last two with a published model, which states only what it needs


class Rule(Enum):
    MATCH = auto()  # the stored value applies, and a command that sets another is refused
    INHERIT = auto()  # the stored value applies, unless the command or a preset sets the key
    FREE = auto()  # the stored value is ignored


MATCH, INHERIT, FREE = Rule

# fmt: off
TABLE = {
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

# Rows for single keys, in place of their scopes'.
OWN_ROWS = {
    # Two names may stand for one tokenizer, so `WeightSource.tokenizer` compares the ids.
    "data.tokenizer":           (INHERIT, INHERIT, INHERIT, INHERIT, INHERIT),
    # `eval.batches` counts global batches, so this decides which samples are scored.
    "train.global_batch":       (INHERIT, INHERIT, FREE,    INHERIT, INHERIT),
    # A `data.provider` may read them.
    "vars":                     (INHERIT, INHERIT, FREE,    INHERIT, INHERIT),
    # An export writes these into the model's own config, from which they are imported again.
    "model.moe.balance_weight": (INHERIT, INHERIT, INHERIT, INHERIT, INHERIT),
    "model.dropout":            (INHERIT, INHERIT, FREE,    INHERIT, INHERIT),
    "model.attention_dropout":  (INHERIT, INHERIT, FREE,    INHERIT, INHERIT),
}

# Further rows for a run under `train.exact`, whose bits depend on these keys.
EXACT_ROWS = {
    "train.exact":        (INHERIT, INHERIT, FREE,     INHERIT, INHERIT),
    "precision.name":     (INHERIT, INHERIT, FREE,     INHERIT, INHERIT),
    "train.exact_max_tp": (MATCH,   INHERIT, FREE,     INHERIT, INHERIT),
    "train.micro_batch":  (MATCH,   INHERIT, FREE,     INHERIT, INHERIT),
}
# fmt: on


def rule_for(key: str, scope: Scope, use: Use, *, exact: bool = False) -> Rule:
    row = (EXACT_ROWS.get(key) if exact else None) or OWN_ROWS.get(key) or TABLE[scope]
    return row[list(Use).index(use)]
