"""`loader.current`."""

from ledger.order.batches import BatchInfo


class Reads:
    """Whether the loop has ever looked at `ends_step`."""

    ends_step = False


class Current:
    """The batch that the loop received last."""

    __slots__ = ("_draw", "_ends_step", "_reads", "_serial", "epoch", "rank", "seed", "step")

    def __init__(
        self,
        draw: BatchInfo,
        epoch: int,
        step: int,
        rank: int,
        seed: int,
        serial: int,
        ends_step: bool,
        reads: Reads,
    ) -> None:
        self.epoch = epoch
        self.step = step
        self.rank = rank
        self.seed = seed
        """Below 2**32, for the model: `torch.manual_seed(current.seed)` makes dropout repeat."""
        self._draw, self._serial, self._ends_step, self._reads = draw, serial, ends_step, reads

    @property
    def batch(self) -> int:
        return self._draw.batch

    @property
    def indices(self) -> list[int]:
        indices: list[int] = self._draw.indices.tolist()
        return indices

    @property
    def padding(self) -> int:
        """How many of the last indices are padding."""
        return self._draw.padding

    @property
    def ends_step(self) -> bool:
        """Whether the optimizer steps after this batch."""
        self._reads.ends_step = True
        return self._ends_step

    def _fields(self) -> dict[str, object]:
        names = "epoch", "batch", "step", "rank", "indices", "padding", "seed"
        return {**{name: getattr(self, name) for name in names}, "ends_step": self._ends_step}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Current) and self._fields() == other._fields()

    def __repr__(self) -> str:
        return f"Current({', '.join(f'{name}={value}' for name, value in self._fields().items())})"
