"""`load_state_dict` on several ranks: each checks the state, and only then does rank 0 write the new attempt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import UNSET
from xxhash import xxh3_64_hexdigest

from ledger.arrays import Ints
from ledger.format.attempts import Parent
from ledger.format.states import State
from ledger.format.tables import PEEKS
from ledger.loader import checkpoint, self_split
from ledger.loader.plan import Resumption
from ledger.reading.history import History
from ledger.reading.snapshot import Snapshot
from ledger.recording.recording import Recording
from ledger.recording.startup import require_same

_UNCHECKED = (
    "The sampler splits itself, and this run has no record of the batches before the state, so its order "
    "could not be checked. The resume is exact only if the sampler gives what it gave then."
)
_FLUSH_SECONDS = 10.0


def agree(
    recording: Recording | None, check: Callable[[bool], Resumption], used: bool
) -> tuple[Resumption, dict[str, Any] | None]:
    """How to go on, and the attempt that records it. An error on any rank is raised on all.

    `check` is told whether the state's last batch was a peek. `used` says whether this rank has delivered batches in
    this attempt.
    """
    if recording is None:
        return check(False), None
    checked: list[Resumption] = []

    def offer(was_peek: bool) -> dict[str, Any]:
        checked[:] = [mine := check(was_peek)]
        if mine.recent:  # rank 0 compares them with the record, so it needs this rank's journal
            recording.gather.flush(min(_FLUSH_SECONDS, recording.coordinator.seconds / 2))
        fingerprint = xxh3_64_hexdigest(repr(checkpoint.encode(_common_part(mine.state))).encode())
        return {"state": fingerprint, "used": used, "rank": recording.shard.rank, "recent": mine.recent}

    def decide(offers: Sequence[dict[str, Any]], was_peek: bool) -> tuple[dict[str, Any], list[str]] | None:
        """None asks all to offer again, for the place before the peek."""
        if not was_peek and _was_peek(recording, checked[0].state):
            return None
        return _start_attempt(recording, checked[0], offers)

    def agree_on(was_peek: bool) -> Any:
        return recording.coordinator.gather_and_decide(
            "load_state_dict", lambda: offer(was_peek), lambda offers: decide(offers, was_peek)
        )

    attempt, warnings = agree_on(False) or agree_on(True)
    return checked[0]._replace(warnings=[*checked[0].warnings, *warnings]), attempt


def _was_peek(recording: Recording, state: State) -> bool:
    """Whether the job went on to take back the batch that the state was saved after."""
    origin = state.origin
    if not state.if_peek or origin is None or not recording.knows(origin.run_id, origin.attempt, origin.attempt_id):
        return False
    rows = Snapshot(recording.directory).rows(PEEKS, origin.attempt).to_pylist()
    named = [(row["rank"], row["seq"], row["kept"]) for row in rows if row["step"] == state.if_peek.step]
    return any(kept and (rank, seq, False) in named for rank, seq, kept in named)


def _common_part(state: State) -> State:
    """Without what the user's own sampler or dataset may make differ from rank to rank."""
    return replace(state, rows=UNSET, sampler_progress=UNSET, if_peek=UNSET)


def _start_attempt(
    recording: Recording, resumption: Resumption, offers: Sequence[dict[str, Any]]
) -> tuple[dict[str, Any], list[str]]:
    """On rank 0. Returns the attempt, and the warnings that only the record can give."""
    require_same("state", [one["state"] for one in offers])
    saved, parent = checkpoint.position_of(resumption.state), None
    if (origin := resumption.state.origin) is not None:
        attempt = origin.attempt if recording.knows(origin.run_id, origin.attempt, origin.attempt_id) else None
        parent = Parent(origin.run_id, attempt, saved.step, saved.serial, saved.batches_skipped)
    unchecked = bool(offers[0]["recent"])
    if unchecked and parent and parent.attempt is not None:
        unchecked = not self_split.compare(recording.directory, parent.attempt, saved, offers)
    warnings = [_UNCHECKED] * unchecked
    if resumption.excluded is not None:
        warnings += _dropped_exclusions(recording, parent.attempt if parent else None, resumption.excluded)
    start = resumption.position
    facts = {
        "first_step": start.step,
        "first_serial": start.serial,
        "seed": resumption.seed,
        "joined": resumption.joined,
    }
    return recording.write_branch(any(one["used"] for one in offers), parent, **facts), warnings


def _dropped_exclusions(recording: Recording, parent: int | None, excluded: Ints) -> list[str]:
    """A state has only a hash of them, so the parent attempt says which they were."""
    remedy = "Unless that is meant, pass the earlier ones to exclude= too."
    if parent is None:
        return (
            [] if excluded.size else [f"The state was saved with exclude=, and this loader excludes nothing. {remedy}"]
        )
    history = History(Snapshot(recording.directory), parent)
    back = np.setdiff1d(history.excluded(history.snapshot.attempt(parent)), excluded)
    message = f"{back.size} sample(s) that were excluded are trained on again, such as {back[:8].tolist()}. {remedy}"
    return [message] if back.size else []
