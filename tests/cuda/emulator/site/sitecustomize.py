"""Python imports this at start-up. It installs the emulator just before torch is first imported."""

import importlib.abc
import importlib.util
import sys


class BeforeTorch(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        spec.loader = self
        return spec

    def exec_module(self, placeholder):
        sys.meta_path.remove(self)
        del sys.modules["torch"]  # `install` imports the real one, which the importer then returns
        from tests.cuda import emulator

        emulator.install()


sys.meta_path.insert(0, BeforeTorch())
