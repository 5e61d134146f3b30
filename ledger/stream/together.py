"""`uneven="stop"`: ending a pass on all ranks with the first that runs dry."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ledger.errors import LedgerError
from ledger.recording.waiting import setting


def waiting_seconds() -> float:
    """How long a rank waits for the others' next batch: by default, as long as torch waits for one that saves alone."""
    return setting("LEDGER_TIMEOUT", 1800, 1e6)


class Together:
    """Asks all processes whether they have another batch. It has a gloo group of its own, so it never touches a GPU."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        self._seconds = waiting_seconds()

    def ask(self, has_it: bool, number: int) -> Callable[[], bool]:
        """Start asking about that batch. The answer is needed only a step later, and has usually come by then."""
        values = torch.tensor([has_it, number, -number], dtype=torch.int64, device="cpu")
        work = dist.all_reduce(values, dist.ReduceOp.MIN, self._group, async_op=True)

        def answer() -> bool:
            try:
                work.wait(timedelta(seconds=self._seconds))
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise _apart(f"another rank has not asked for batch {number} ({cause})") from error
            all_have_it, lowest, highest = values.tolist()
            if lowest != -highest:
                raise _apart(f"one rank is at batch {lowest} of its pass, and another at batch {-highest}")
            return bool(all_have_it)

        return answer

    def close(self) -> None:
        end_group(vars(self).pop("_group", None))


def end_group(group: dist.ProcessGroup | None) -> None:
    """The caller must not keep it: a forked worker that collects it as garbage waits for threads that it lacks."""
    if group is None:
        return
    with suppress(ValueError, RuntimeError, AssertionError):  # the job has destroyed all its groups already
        dist.destroy_process_group(group)
    # Whichever of the two goes last waits for gloo's threads, and those may need the GIL to free a tensor. The backend
    # lets go of the GIL for that, and the group does not in every version of torch.
    backend = group._get_backend(torch.device("cpu"))  # noqa: SLF001
    del group
    del backend


def _apart(how: str) -> LedgerError:
    return LedgerError(
        f'With uneven="stop", all ranks take each batch together, and {how}. For a look at the data on one rank, use '
        "loader.unrecorded(). LEDGER_TIMEOUT sets the deadline."
    )
