"""The `optim.*` keys."""

from runner.config.section import (
    CODE,
    Fraction,
    Legacy,
    Needs,
    NonNegative,
    Positive,
    Section,
    key,
)

NOT_FSDP = Needs("ddp=torch or ddp=local", lambda c: c.ddp.name != "fsdp")
NOT_SGD = Needs("optim.name=adamw", lambda c: c.optim.name != "sgd")


class OptimConfig(Section):
    name: str = key(
        "adamw",
        "adamw, sgd, a stock class such as torch.optim:RMSprop, or your own as file.py:name",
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
        Needs("optim.name=sgd", lambda c: c.optim.name != "adamw"),
    )
    weight_decay: NonNegative = key(0.1, "Weight decay, which is never applied to norms and biases")
    honor_settings: bool = key(
        True,
        "Keep the learning rates of your own optimizer's groups, relative to optim.lr, and pass "
        "betas, eps and momentum to a stock class. false ignores them",
        Legacy(False, lambda c: c.optim.name not in ("adamw", "sgd")),
    )
    zero: bool = key(
        False,
        "Shard the optimizer state and the EMA over the data-parallel ranks (ZeRO-1)",
        NOT_FSDP,
    )
