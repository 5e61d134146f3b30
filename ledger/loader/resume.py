"""`load_state_dict` on several ranks: each checks the state, and only then does rank 0 write the new attempt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import UNSET
from xxhash import xxh3_64_hexdigest

from ledger.format.attempts import Parent
from ledger.format.states import State
from ledger.loader import checkpoint, self_split
from ledger.loader.plan import Plan, Resumption
from ledger.recording.recording import Recording
from ledger.recording.startup import require_same

_UNCHECKED = (
    "The sampler splits itself, and this run has no record of the batches before the state, so its order "
    "could not be checked. The resume is exact only if the sampler gives what it gave then."
)
_FLUSH_SECONDS = 10.0


def agree(
    plan: Plan, recording: Recording | None, mapping: Any, present: State, used: bool
) -> tuple[Resumption, tuple[int, str] | None]:
    """How to go on from the state, and the number and id of the attempt that records it.

    An error on any rank is raised on all. `used` says whether this rank has delivered batches in this attempt.
    """

    def check() -> Resumption:
        saved = checkpoint.decode(mapping)
        plan.check_state(saved, present)
        return plan.resumption(saved, present)

    if recording is None:
        return check(), None
    checked: list[Resumption] = []

    def offer() -> dict[str, Any]:
        checked.append(mine := check())
        if mine.recent:  # rank 0 compares them with the record, so it needs this rank's journal
            recording.gather.flush(min(_FLUSH_SECONDS, recording.coordinator.seconds / 2))
        fingerprint = xxh3_64_hexdigest(repr(checkpoint.encode(_common_part(mine.state))).encode())
        return {"state": fingerprint, "used": used, "rank": recording.shard.rank, "recent": mine.recent}

    (number, attempt_id), unchecked = recording.coordinator.gather_and_decide(
        "load_state_dict", offer, lambda offers: _start_attempt(recording, checked[0], offers)
    )
    warnings = [*checked[0].warnings, *[_UNCHECKED] * unchecked]
    return checked[0]._replace(warnings=warnings), (number, attempt_id)


def _common_part(state: State) -> State:
    """Without what the user's own sampler or dataset may make differ from rank to rank."""
    return replace(state, rows=UNSET, sampler_progress=UNSET)


def _start_attempt(
    recording: Recording, resumption: Resumption, offers: Sequence[dict[str, Any]]
) -> tuple[tuple[int, str], bool]:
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
