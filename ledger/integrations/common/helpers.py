"""What several integrations do alike to keep a framework's counters and the loader in step."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from ledger.errors import CannotLog, LedgerError, pass_on_if_signalled, warn
from ledger.loader.framework import FrameworkDriver, SavedAt, grouped


class LossLog:
    """Logs a framework's loss. The user has not asked for that, so a loss that cannot be logged stops no job."""

    def __init__(self) -> None:
        self._has_warned = False

    def log(self, drivers: Iterable[FrameworkDriver], work_out: Callable[[], Any]) -> None:
        try:
            loss = work_out()
        except Exception as error:  # the framework has accepted this loss, whatever it is
            pass_on_if_signalled(error)
            self._leave_out(error)
            return
        try:
            for driver in drivers:
                driver.log_loss(loss)
        except CannotLog as error:
            self._leave_out(error)

    def _leave_out(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The training step's loss is left out of the record, and training goes on. To have one there, pass "
                f"a number to the loader's log. {type(error).__name__}: {error}"
            )


def whole(value: Any) -> Any:
    """A DTensor's full value, and anything else as it is. Every process of the DTensor's mesh must call this."""
    return value.detach().full_tensor() if hasattr(value, "full_tensor") else value


def require_history(driver: FrameworkDriver, where: str, remedy: str) -> None:
    """Call this when the framework goes on from `where`. It raises if the loader is still at its start."""
    if not driver.loader.step:
        raise LedgerError(
            f"Training goes on from {where}, and the loader has no state from there, so nothing says which "
            f"batches these weights have seen. {remedy}"
        )


def batches_behind(driver: FrameworkDriver, saved: SavedAt, accumulate: int) -> int:
    """How many batches of a resumed epoch the framework should count as done.

    A framework ends an epoch when its count reaches `len(loader)`. With the saved batch size and ranks, the answer is
    the saved count. With others it may be less, so that all the remaining batches fit. It is always whole steps.
    """
    behind = saved.batch if driver.length is None else min(saved.batch, driver.length - driver.batches_left())
    return max(0, behind) // accumulate * accumulate


def with_all_ranks(driver: FrameworkDriver, state: dict[str, str]) -> dict[str, str]:
    """The state to put in a checkpoint. Every rank calls this.

    A framework saves only rank 0's state, and gives it to all. Under `local=True` each rank has a state of its own, so
    they are all put into that one. `own_state` takes them out again.
    """
    if not (driver.is_local and grouped()):
        return state
    states: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    return state | {f"rank {rank}": json.dumps(state) for rank, state in enumerate(states)}


def own_state(driver: FrameworkDriver, state: Mapping[str, Any]) -> Mapping[str, Any]:
    own = state.get(f"rank {dist.get_rank()}") if driver.is_local and grouped() else None
    return state if own is None else json.loads(own)


@contextmanager
def replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, that one object has `method` in place of its own."""
    earlier = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
