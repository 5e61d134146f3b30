"""Where a launch begins. Rank 0 works that out from the run, and sends it to the others."""

import hashlib
from pathlib import PurePath
from typing import Any, NamedTuple

import ledger
from ledger import LedgerError
from ledger.buckets.urls import Url
from ledger.train.bucket_checkpoints import checkpoints_of
from ledger.train.checkpoint_file import Checkpoint
from ledger.train.config import Config
from ledger.train.run_files import read_file

_STEPS_SEARCHED = 100
"""A spike's cause can lie this far before it. A later checkpoint would have its effect, and so clear it untried."""


class Launch(NamedTuple):
    """What a launch starts from."""

    step: int
    checkpoint: Checkpoint | None
    exclude: list[Any]
    settings: dict[str, Any]
    """The config as checkpoints hold it, to tell a restart from a launch that asks for something new."""
    attempt: int
    """For the names of checkpoints in a bucket."""


def plan_launch(config: Config) -> Launch:
    exclude = ledger.read_indices(config.exclude) if isinstance(config.exclude, str) else config.exclude
    settings = config.to_dict()
    # Moving the run, allowing changes or renaming the file of indices does not change what is trained. Editing it does.
    del settings["run_dir"], settings["resume"]
    fingerprint = hashlib.sha256(repr(exclude).encode()).hexdigest()[:12]
    settings["exclude"] = f"a list of {len(exclude)} ({fingerprint})" if exclude else "empty"
    attempt = checkpoints_of(config.run_dir).next_attempt() if config.run_dir else 0
    checkpoint = _for_replay(config, config.replay) if config.replay else _for_resume(config, settings)
    if checkpoint:
        was, now = checkpoint["settings"]["optimizer"]["_target_"], config.optimizer.get("_target_")
        if was != now:
            raise LedgerError(
                f"{config.replay or config.run_dir} was trained with {was}, but the optimizer is now {now}. "
                "Launch with the run's optimizer, or start another run."
            )
    return Launch(checkpoint["step"] if checkpoint else 0, checkpoint, list(exclude), settings, attempt)


def _for_resume(config: Config, settings: dict[str, Any]) -> Checkpoint | None:
    assert config.run_dir is not None
    checkpoints = checkpoints_of(config.run_dir)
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
    if newest and config.start is None and _is_untrained_other_model(newest, settings):
        return None
    # An automatic restart repeats `start=`. The launch that it continues has gone back already, so it must not again.
    if config.start is None or (newest and newest["settings"] == settings):
        return newest
    return checkpoints.load_up_to(config.start)


def _is_untrained_other_model(checkpoint: Checkpoint, settings: dict[str, Any]) -> bool:
    return checkpoint["step"] == 0 and checkpoint["settings"]["model"] != settings["model"]


def _for_replay(config: Config, replayed: str | Url) -> Checkpoint | None:
    run, checkpoints = ledger.open(replayed), checkpoints_of(replayed)
    if config.run_dir is not None:
        into = checkpoints_of(config.run_dir).run_dir
        if PurePath(str(into)).is_relative_to(str(checkpoints.run_dir)) or read_file(into, "ledger.json") is not None:
            raise LedgerError(
                f"A replay records into a new directory outside {replayed}, which run_dir={config.run_dir} "
                "is not. Choose another, or leave run_dir out to record nothing."
            )
    start = config.start
    if config.bisect is not None:
        if config.bisect not in run.steps:
            raise LedgerError(
                f"{replayed} has no step {config.bisect}: it ends before step {run.steps.stop}. "
                "Give bisect a step that `ledger spikes` lists."
            )
        if start is None:
            earlier = [step for step in checkpoints.steps() if step < config.bisect]
            far_enough = [step for step in earlier if step <= config.bisect - _STEPS_SEARCHED]
            start = max(far_enough, default=min(earlier, default=0))
    if not start:
        return checkpoints.load(0) if 0 in checkpoints.steps() else None
    if start not in run.steps:
        raise LedgerError(
            f"{replayed} has no step {start}: it ends before step {run.steps.stop}. Choose an earlier start."
        )
    return checkpoints.load_up_to(start)
