"""Looking through a batch sampler at the sampler inside it."""

from typing import Any


def layers(sampler: Any) -> list[Any]:
    """The sampler, and then the one that it wraps as `.sampler`, if any."""
    return [one for one in (sampler, getattr(sampler, "sampler", None)) if one is not None]
