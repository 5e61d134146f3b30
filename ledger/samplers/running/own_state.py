"""A sampler's own `state_dict`, as text."""

from typing import Any

import msgspec

from ledger import plain_data
from ledger.errors import if_possible
from ledger.samplers.wrapping import layers


def _stateful_layer(sampler: Any) -> Any:
    """The sampler, or the one inside a batch sampler, if it has `state_dict` and `load_state_dict`."""
    names = "state_dict", "load_state_dict"
    return next(
        (layer for layer in layers(sampler) if all(callable(getattr(layer, name, None)) for name in names)), None
    )


def state_of(sampler: Any) -> str | None:
    """Its own state as JSON, if it has one and that is plain data."""
    if (layer := _stateful_layer(sampler)) is not None:
        with if_possible():  # some have no state before their first pass, or need arguments
            return as_text(layer.state_dict())
    return None


def load_state(sampler: Any, state: str) -> None:
    _stateful_layer(sampler).load_state_dict(from_text(state))


def as_text(value: Any) -> str:
    return msgspec.json.encode(plain_data.to_json(value)).decode()


def from_text(text: str) -> Any:
    return plain_data.from_json(msgspec.json.decode(text))
