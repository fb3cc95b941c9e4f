import pytest

from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import train
from tests.support.generation import LIVELY, save_llama


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    """A GPT with 300 rows for its 257 ids, saved by two tensor-parallel ranks, with an EMA."""
    folder = tmp_path_factory.mktemp("run")
    train(folder, *LIVELY, "model.vocab_size=300", "ema.decay=0.9", "parallel.tp=2")
    return folder


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    """A model's folder with 4,096 positions and a token for each byte."""
    return save_llama(tmp_path_factory.mktemp("llama"), byte_tokenizer())
