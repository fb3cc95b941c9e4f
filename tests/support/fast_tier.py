"""What a test marked `fast` may not do: run a command, or start ranks or another Python."""

import contextlib
import subprocess
import sys
from multiprocessing.process import BaseProcess

import pytest

from runner import api
from runner.__main__ import main


@contextlib.contextmanager
def enforced():
    """Fail the test that does so within this block, or whose fixture does."""
    popen = subprocess.Popen.__init__

    def popen_unless_python(self, args, *rest, **options):
        if sys.executable in str(args):
            _refuse()
        popen(self, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        # Tests import these by name, so it is their code that has to be replaced.
        patch.setattr(main, "__code__", _refuse.__code__)
        patch.setattr(api.run, "__code__", _refuse.__code__)
        patch.setattr(BaseProcess, "start", _refuse)
        patch.setattr(subprocess.Popen, "__init__", popen_unless_python)
        yield


def _refuse(*_, **__):
    import pytest  # this code also runs with the globals of the functions that it replaces

    pytest.fail("a test marked `fast` may not run a command, or start ranks or another Python")
