"""The `optim.*` keys."""

from typing import Any

from runner.config.section import (
    CODE,
    LAYOUT,
    Count,
    Fraction,
    Needs,
    NonNegative,
    Positive,
    Section,
    key,
)

NOT_FSDP = Needs("ddp=torch or ddp=local", lambda c: c.ddp.name != "fsdp")
NOT_SGD = Needs("optim.name=adamw", lambda c: c.optim.name != "sgd")
BUILT_IN_OPTIMIZERS = ("adamw", "muon", "sgd")


class MuonConfig(Section):
    momentum: Fraction = key(0.95, "The decay rate of the hidden matrices' momentum")
    nesterov: bool = key(True, "Use Nesterov's momentum")
    iterations: Count = key(5, "The number of Newton-Schulz iterations")


class GroupConfig(Section):
    match: str  # a glob over the names of parameters
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None


class OptimConfig(Section):
    name: str = key(
        "adamw",
        "adamw, muon (with AdamW for all but the hidden matrices), sgd, a stock class such as "
        "torch.optim:RMSprop, or your own as file.py:name",
        CODE,
    )
    lr: NonNegative = key(1e-3, "The peak learning rate")
    betas: tuple[Fraction, Fraction] = key(
        (0.9, 0.95),
        "The decay rates of the two moments, for AdamW and stock classes that have them",
        NOT_SGD,
    )
    eps: Positive = key(1e-8, "The epsilon of AdamW, and of stock classes that have one", NOT_SGD)
    momentum: Fraction = key(
        0.0,
        "The momentum of SGD, and of stock classes that have one",
        Needs(
            "optim.name=sgd; Muon has optim.muon.momentum",
            lambda c: c.optim.name not in ("adamw", "muon"),
        ),
    )
    weight_decay: NonNegative = key(0.1, "Weight decay, for all but norms and biases")
    muon: MuonConfig = key(
        MuonConfig(), "Muon", Needs("optim.name=muon", lambda c: c.optim.name == "muon")
    )
    groups: list[GroupConfig] = key(
        [],
        "A list of {match: GLOB, lr_scale: 1, weight_decay: null} over the names of parameters. "
        "The first match wins, and each must match something",
    )
    options: dict[str, Any] = key(
        {}, "Further arguments of a stock optimizer, or keys that your own reads"
    )
    zero: bool = key(
        False,
        "Shard the optimizer state and the EMA over the data-parallel ranks (ZeRO-1)",
        NOT_FSDP,
        LAYOUT,
    )
