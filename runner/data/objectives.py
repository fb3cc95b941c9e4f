"""What a model is asked to predict of each sample."""

from typing import TYPE_CHECKING

from runner.config.schema import Config
from runner.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from runner.data.datasets import Dataset


def with_objective(dataset: "Dataset", config: Config, tokenizer: Tokenizer) -> "Dataset":
    """`dataset` as the configured model learns from it. A decoder predicts each next token."""
    return dataset
