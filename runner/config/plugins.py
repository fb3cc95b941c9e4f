"""Tasks and model families are found by name: each is one module in its package."""

import importlib
import pkgutil
from types import ModuleType


def plugin_names(package: str) -> list[str]:
    return [
        module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)
    ]


def import_plugin(package: str, name: str) -> ModuleType:
    return importlib.import_module(f"{package}.{name}")
