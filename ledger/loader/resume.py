"""`load_state_dict` on several ranks: each checks the state, and only then does rank 0 write the new attempt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import UNSET
from xxhash import xxh3_64_hexdigest

from ledger.format.attempts import Parent
from ledger.format.states import State
from ledger.format.tables import PEEKS
from ledger.loader import checkpoint, self_split
from ledger.loader.plan import Plan, Resumption
from ledger.reading.snapshot import Snapshot
from ledger.recording.recording import Recording
from ledger.recording.startup import require_same

_UNCHECKED = (
    "The sampler splits itself, and this run has no record of the batches before the state, so its order "
    "could not be checked. The resume is exact only if the sampler gives what it gave then."
)
_FLUSH_SECONDS = 10.0


def agree(
    plan: Plan, recording: Recording | None, mapping: Any, present: State, used: bool
) -> tuple[Resumption, dict[str, Any] | None]:
    """How to go on from the state, and the attempt that records it.

    An error on any rank is raised on all. `used` says whether this rank has delivered batches in this attempt.
    """

    def check(was_peek: bool = False) -> Resumption:
        saved = checkpoint.decode(mapping)
        if was_peek and saved.if_peek:
            saved = replace(saved, place=saved.if_peek)
        plan.check_state(saved, present)
        return plan.resumption(saved, present)

    if recording is None:
        return check(), None
    checked: list[Resumption] = []

    def offer(was_peek: bool) -> dict[str, Any]:
        checked[:] = [mine := check(was_peek)]
        if mine.recent:  # rank 0 compares them with the record, so it needs this rank's journal
            recording.gather.flush(min(_FLUSH_SECONDS, recording.coordinator.seconds / 2))
        fingerprint = xxh3_64_hexdigest(repr(checkpoint.encode(_common_part(mine.state))).encode())
        return {"state": fingerprint, "used": used, "rank": recording.shard.rank, "recent": mine.recent}

    def decide(offers: Sequence[dict[str, Any]], was_peek: bool) -> tuple[dict[str, Any], bool] | None:
        """None asks all to offer again, for the place before the peek."""
        if not was_peek and _was_peek(recording, checked[0].state):
            return None
        return _start_attempt(recording, checked[0], offers)

    def agree_on(was_peek: bool) -> Any:
        return recording.coordinator.gather_and_decide(
            "load_state_dict", lambda: offer(was_peek), lambda offers: decide(offers, was_peek)
        )

    attempt, unchecked = agree_on(False) or agree_on(True)
    warnings = [*checked[0].warnings, *[_UNCHECKED] * unchecked]
    return checked[0]._replace(warnings=warnings), attempt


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
) -> tuple[dict[str, Any], bool]:
    """On rank 0. Returns the attempt, and whether the order had to go unchecked."""
    require_same("state", [one["state"] for one in offers])
    saved, parent = checkpoint.position_of(resumption.state), None
    if (origin := resumption.state.origin) is not None:
        attempt = origin.attempt if recording.knows(origin.run_id, origin.attempt, origin.attempt_id) else None
        parent = Parent(origin.run_id, attempt, saved.step, saved.serial, saved.batches_skipped)
    unchecked = bool(offers[0]["recent"])
    if unchecked and parent and parent.attempt is not None:
        unchecked = not self_split.compare(recording.directory, parent.attempt, saved, offers)
    start = resumption.position
    facts = {"first_step": start.step, "first_serial": start.serial, "seed": resumption.seed}
    return recording.write_branch(any(one["used"] for one in offers), parent, **facts), unchecked
