"""Plain data as JSON, with its types: a sampler's state, or what it yields. Reading it runs no code."""

import base64
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DEFAULTS = int, float, list, set, dict, Counter
_EMPTY_MAPPINGS: dict[str, dict[Any, Any]] = {
    "dict": {},
    "OrderedDict": OrderedDict(),
    "Counter": Counter(),
    **{f"defaultdict of {kind.__name__}": defaultdict(kind) for kind in _DEFAULTS},
}


def to_json(value: Any) -> Any:
    """Lists, numbers and text stay as they are, and all else becomes `{tag: content}`. Raises `TypeError`."""
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and abs(value) < 2**63):
        return value
    if kind is float and np.isfinite(value):
        return value
    if kind in (int, float):
        return {kind.__name__: repr(value)}
    if kind is list:
        return [to_json(item) for item in value]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [to_json(item) for item in (value if kind is tuple else sorted(value, key=repr))]}
    if isinstance(value, dict):
        return {_tag_of(value): [[to_json(key), to_json(item)] for key, item in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor):
        return {"tensor": to_json(value.numpy(force=True))}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        content = [value.dtype.str, list(value.shape), to_json(value.tobytes())]
        return {"array" if isinstance(value, np.ndarray) else "scalar": content}
    raise TypeError(f"a {kind.__name__} is not plain data")


def _tag_of(mapping: dict[Any, Any]) -> str:
    """A class of the user's comes back as a `dict`, since to make it again would run code."""
    for tag, empty in _EMPTY_MAPPINGS.items():
        if type(mapping) is type(empty) and _default_of(mapping) is _default_of(empty):
            return tag
    return "dict"


def _default_of(mapping: dict[Any, Any]) -> Any:
    return mapping.default_factory if isinstance(mapping, defaultdict) else None


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    content = from_json(content)
    if tag in ("array", "scalar"):
        array = np.frombuffer(content[2], content[0]).reshape(content[1]).copy()
        return array if tag == "array" else array[()]
    if tag in _EMPTY_MAPPINGS:
        mapping = _EMPTY_MAPPINGS[tag].copy()
        mapping.update(dict(content))
        return mapping
    makers: dict[str, Any] = {"int": int, "float": float, "bytes": base64.b64decode, **_COLLECTIONS}
    return torch.from_numpy(content) if tag == "tensor" else makers[tag](content)
