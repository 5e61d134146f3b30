"""`start_at`: working out where a job stands that has no state, from its count of epochs, batches and steps."""

from msgspec.structs import replace

from ledger.errors import LIMIT, LedgerError
from ledger.format.attempts import Joined
from ledger.order.cursor import Cursor
from ledger.resume.resumer import Start
from ledger.samplers.adapter import PassKey, SamplerAdapter

_OTHER_ORDER = (
    "The job had shuffled epoch {epoch} in an order that cannot be made again, so the rest of that epoch repeats some "
    "samples and misses others. Later epochs are whole. To avoid that, join between two epochs."
)


def locate(adapter: SamplerAdapter, key: PassKey, start: Start, accumulate: int) -> tuple[Cursor, Joined, list[str]]:
    """Where that job stands, what its attempt says of that, and warnings.

    Serials count as if every epoch had been recorded, so that `current.seed` is what it would have been.
    """
    epoch, batch, step, ends_epoch = start
    fresh = Cursor(epoch, step=step, passes=epoch)
    adapter.pass_epochs(key)
    as_it_was = adapter.without_exclusions()  # exclusions came with the ledger
    length = as_it_was.length(key)
    fresh = replace(fresh, serial=(epoch * (length or 0) + batch) % LIMIT)
    if not batch:
        return fresh, Joined(epoch, 0, 0), []
    if (last := as_it_was.order(key).pick({batch - 1}).get(batch - 1)) is None:
        raise LedgerError(
            f"start_at got batch={batch}, and epoch {epoch} has {length or 'fewer'} batches on each rank. Count one "
            "rank's batches of this epoch alone, and join with the job's own batch size and number of ranks."
        )
    is_done = last.last or ends_epoch
    cursor = replace(
        fresh,
        phase="done" if is_done else "under way",
        position=last.end,
        fingerprint=last.fingerprint,
        batch=batch,
        microbatch=0 if is_done else batch % accumulate,
    )
    warnings = [] if is_done or adapter.is_plain_order(key) else [_OTHER_ORDER.format(epoch=epoch)]
    return cursor, Joined(epoch, batch, adapter.order(key).samples_before(last.end)), warnings
