"""What the ledger reads from a sampler once, and what a state depends on. A later change is refused."""

from typing import Any, NamedTuple

from ledger.order.choosing import is_torch_batch_sampler
from ledger.order.wrapping import named_shard


class FixedSettings:
    """A sampler's settings, as they were when recording began."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._then = sampler, _read(sampler)

    def change(self) -> str | None:
        """The first setting that has changed since, in words, or None."""
        now = _read(self._sampler)
        changed = (name for name, was in self._then.items() if now[name] != was)
        return next((f"{name} was {self._then[name]!r:.60}, and now is {now[name]!r:.60}" for name in changed), None)


def _read(sampler: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"The sampler's rank and num_replicas": tuple(named_shard(sampler) or ())}
    if is_torch_batch_sampler(sampler):
        found |= {name: getattr(sampler, name) for name in ("batch_size", "drop_last")}
        found["The batch sampler's sampler"] = _Itself(sampler.sampler)
    return found


class _Itself(NamedTuple):
    """Compares by identity, since a sampler may be a long list."""

    value: Any

    def __ne__(self, other: object) -> bool:
        return not isinstance(other, _Itself) or self.value is not other.value

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__}"
