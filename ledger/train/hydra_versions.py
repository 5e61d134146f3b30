"""The calls that differ between Hydra 1.3 and 1.4. Each version warns of the other's way, or does not have it."""

from collections.abc import Callable
from typing import Any

import hydra
from omegaconf import OmegaConf
from packaging.version import Version

_IS_1_3 = Version(hydra.__version__).release < (1, 4)

VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if _IS_1_3 else {}
"""Keyword arguments for `hydra.main`."""


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    """Hydra 1.4 comes with OmegaConf 2.4, which renames this."""
    register: Callable[..., None] = OmegaConf.register_new_resolver if _IS_1_3 else OmegaConf.register_resolver
    register(name, resolver, replace=True)


def instantiate(recipe: dict[str, Any], *args: object) -> Any:
    """Call a recipe's `_target_`, whichever it is.

    Hydra 1.4 asks for a list of the allowed targets, or for word that the settings are trusted. No list fits a trainer
    that runs its user's code: it would also have to name the class of each model that a function returns.
    """
    utils: Any = hydra.utils  # the names differ by version
    trust = {} if _IS_1_3 else {"_execution_whitelist_": utils.UNSAFE_DISABLE_EXECUTION_CHECKS}
    return utils.instantiate(recipe, *args, _convert_="all", **trust)
