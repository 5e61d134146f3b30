"""Where a launch begins. Rank 0 works that out from its disk, and sends it to the others."""

import hashlib
import os
from typing import Any, NamedTuple

import msgspec

import ledger
from ledger import LedgerError
from ledger.train.checkpoints import Checkpoint, Checkpoints
from ledger.train.config import Config


class Launch(NamedTuple):
    """What a launch starts from."""

    step: int
    checkpoint: Checkpoint | None
    exclude: list[Any]
    settings: dict[str, Any]
    """The config as checkpoints hold it, to tell a restart from a launch that asks for something new."""


def plan_launch(config: Config) -> Launch:
    exclude = ledger.read_indices(config.exclude) if isinstance(config.exclude, str) else config.exclude
    settings = msgspec.to_builtins(config)
    # Moving the run, allowing changes or renaming the file of indices does not change what is trained. Editing it does.
    del settings["run_dir"], settings["resume"]
    fingerprint = hashlib.sha256(repr(exclude).encode()).hexdigest()[:12]
    settings["exclude"] = f"a list of {len(exclude)} ({fingerprint})" if exclude else "empty"
    checkpoint = _for_replay(config, config.replay) if config.replay else _for_resume(config, settings)
    if checkpoint:
        was, now = checkpoint["settings"]["optimizer"]["_target_"], config.optimizer.get("_target_")
        if was != now:
            raise LedgerError(
                f"{config.replay or config.run_dir} was trained with {was}, but the optimizer is now {now}. "
                "Launch with the run's optimizer, or start another run."
            )
    return Launch(checkpoint["step"] if checkpoint else 0, checkpoint, list(exclude), settings)


def _for_resume(config: Config, settings: dict[str, Any]) -> Checkpoint | None:
    assert config.run_dir is not None
    checkpoints = Checkpoints(config.run_dir)
    steps = checkpoints.steps()
    newest = checkpoints.load(steps[-1]) if steps else None
    if newest and newest["settings"]["replay"]:
        raise LedgerError(f"{config.run_dir} holds a replay, which cannot be trained on. Use another run_dir.")
    if not steps and config.start is not None:
        try:
            ledger.open(config.run_dir)
        except LedgerError as error:
            raise LedgerError(
                f"start={config.start} needs a run to go back in; leave it out of a new one. {error}"
            ) from error
    # Nothing trained is kept yet, so a model that did not fit the data can be corrected in place.
    if newest and newest["step"] == 0 and config.start is None and newest["settings"]["model"] != settings["model"]:
        return None
    # A restart has the command line of the launch that it continues, which has gone back already.
    if config.start is None or (newest and newest["settings"] == settings):
        return newest
    return checkpoints.load_up_to(config.start)


def _for_replay(config: Config, replayed: str) -> Checkpoint | None:
    run, checkpoints = ledger.open(replayed), Checkpoints(replayed)
    if config.run_dir is not None:
        into = Checkpoints(config.run_dir).run_dir
        if into.is_relative_to(checkpoints.run_dir) or os.path.exists(into / "ledger.json"):
            raise LedgerError(
                f"A replay records into a new directory outside {replayed}, which run_dir={config.run_dir} "
                "is not. Choose another, or leave run_dir out to record nothing."
            )
    if not config.start:
        return checkpoints.load(0) if 0 in checkpoints.steps() else None
    if config.start not in run.steps:
        raise LedgerError(
            f"{replayed} has no step {config.start}: it ends before step {run.steps.stop}. Choose an earlier start."
        )
    return checkpoints.load_up_to(config.start)
