"""Making a loader's session. It starts up at once if it can, and otherwise at its first batch or load."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ledger.errors import LedgerError
from ledger.format.directory import RunDirectory
from ledger.loader import registry, shards
from ledger.loader.replay_plan import ReplayPlan
from ledger.loader.sampler_plan import SamplerPlan
from ledger.loader.session import Session
from ledger.loader.stream_plan import StreamPlan
from ledger.recording.lock import check_free
from ledger.recording.recording import refuse_together

P = TypeVar("P", bound=SamplerPlan | StreamPlan)


def start_recording(make_plan: Callable[[], P], local: bool) -> tuple[Session, P]:
    """What `make_plan` refuses on one rank is raised on all. `local` says that the others take no part."""
    try:
        plan = make_plan()
    except LedgerError as error:
        if not local and shards.grouped():
            refuse_together(error)
        raise
    session = Session(plan)
    assert plan.path is not None
    if session.stands_by:
        return session, plan
    registry.claim(plan.path, session)
    try:
        if local or shards.grouped():
            session.start()
        elif isinstance(
            plan.path, Path
        ):  # a process group may still come, so only what this process can see is checked now
            RunDirectory.find(plan.path)
            check_free(plan.path)
    except BaseException:
        session.close(0.0)
        raise
    return session, plan


def start_replay(plan: ReplayPlan) -> Session:
    session = Session(plan)
    registry.watch(session)
    if plan.path is not None:
        registry.claim(plan.path, session)
        if shards.grouped():
            session.start()
    return session
