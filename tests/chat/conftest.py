import pytest

from tests.chat.styles import save_tokenizer
from tests.data.conftest import cache, console  # noqa: F401
from tests.models import theirs
from tests.models.conftest import from_hub  # noqa: F401


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A random Llama of 64 positions with a template in Gemma's style."""
    folder = theirs.save_random("llama", tmp_path_factory.mktemp("chat_model"))
    return save_tokenizer(folder, "gemma")
