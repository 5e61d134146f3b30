"""The calls that differ between Hydra 1.3 and 1.4. Each version warns of the other's way, or does not have it."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from omegaconf import OmegaConf
from packaging.version import Version

_IS_1_3 = Version(hydra.__version__).release < (1, 4)
_SYSTEM_MODULES = {"os", "posix", "shutil"}
"""A whitelist would let these remove files and end processes, which Hydra refuses by default."""

VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if _IS_1_3 else {}
"""Keyword arguments for `hydra.main`."""


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    """Hydra 1.4 comes with OmegaConf 2.4, which renames this."""
    register: Callable[..., None] = OmegaConf.register_new_resolver if _IS_1_3 else OmegaConf.register_resolver
    register(name, resolver, replace=True)


def instantiate(recipe: dict[str, Any], *args: object) -> Any:
    """Call a recipe's `_target_`. Hydra's refusal of dangerous targets, such as `eval`, stays on."""
    allowed = {} if _IS_1_3 else {"_execution_whitelist_": [f"{name}.*" for name in _packages()]}
    return hydra.utils.instantiate(recipe, *args, _convert_="all", **allowed)


def _packages() -> set[str]:
    """Where a target may be from, as Hydra 1.4 asks.

    Naming the recipe's own targets is not enough: the list must also hold the class of a model that a function returns.
    """
    importable = {module.name for module in pkgutil.iter_modules()}
    imported = {name.partition(".")[0] for name in list(sys.modules)}
    folders = {path.name for root in sys.path for path in Path(root).glob("*/")}  # a package needs no __init__.py
    return {name for name in importable | imported | folders if name.isidentifier()} - _SYSTEM_MODULES
