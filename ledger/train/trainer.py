"""The training loop. Recording, resuming and replaying all run through it."""

import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ledger
from ledger.train import streams
from ledger.train.bucket_checkpoints import checkpoints_of
from ledger.train.checkpoint_file import Checkpoint
from ledger.train.checkpoints import Checkpoints
from ledger.train.config import Config, build
from ledger.train.console import say, warn
from ledger.train.data import Mixture
from ledger.train.launch import Launch, plan_launch
from ledger.train.learner import Learner
from ledger.train.progress import ProgressLog, say_origin, weights_hash
from ledger.train.ranks import from_rank_0
from ledger.train.signals import StopRequest


def train(config: Config, device: torch.device) -> int:
    """Train, resume or replay, as `config` says. Returns the exit status."""
    say(f"rank {dist.get_rank()}: pid {os.getpid()} on {socket.gethostname()}, {device}", every_rank=True)
    launch = from_rank_0(lambda: plan_launch(config))
    learner = Learner(config, device)
    files = checkpoints_of(config.run_dir) if config.run_dir and dist.get_rank() == 0 else None
    progress = ProgressLog(each_batch_from=config.start if config.replay else None)
    step, stopped_by = launch.step, 0
    saved = step if launch.checkpoint and not config.replay else None

    def save() -> None:
        nonlocal saved
        if saved != step:
            # On every rank, since it makes that rank send its batches to rank 0 at once.
            data = loader.state_dict()
            if files:
                model, optimizer = learner.model.state_dict(), learner.optimizer.state_dict()
                state = Checkpoint(step=step, model=model, optimizer=optimizer, data=data, settings=launch.settings)
                files.save(state, config.checkpoint.keep)
            saved = step

    def skip_if_due() -> None:
        if config.skip and step == config.start:
            save()  # before the skip, so that a restart from here makes it once
            loader.skip(config.skip)
            say(f"skipped the data of {config.skip} steps at step {step}")

    if launch.checkpoint:
        learner.restore(launch.checkpoint)
    with StopRequest() as request, make_loader(config, launch, device, request) as loader, uploading_on_failure(files):
        if launch.checkpoint and not config.replay:
            loader.load_state_dict(launch.checkpoint["data"])
        say_origin(config, launch)
        launch = launch._replace(checkpoint=None)  # frees a second copy of the weights
        if files and not files.begin(config, saved, launch.attempt):
            saved = None
        save()
        skip_if_due()

        for batch in batches(loader, config):
            current = loader.current
            assert current is not None
            losses = learner.learn(batch, current.seed, current.ends_step)
            loader.log(loss=losses)
            progress.show(loader, losses)
            if current.ends_step:
                step = current.step + 1
                stopped_by = request.agreed()
                if stopped_by or step == config.stop:
                    break
                if step % config.checkpoint.every == 0:
                    save()
                skip_if_due()
        save()
        # Inside the block, so that no other job can take the run while the last checkpoints are uploaded.
        unsent = from_rank_0(lambda: files.finish(lambda: bool(stopped_by) or request.has_come()) if files else None)

    if unsent and not stopped_by:
        raise ledger.LedgerError(unsent)
    if unsent and files:
        warn(unsent)
    ending = f"stopped by {signal.Signals(stopped_by).name}" if stopped_by else "finished"
    say(f"{ending} at step {step}, weights sha256 {weights_hash(learner.model)}")
    # Not 0 after a signal: where only one node had it, torchrun must restart the others.
    return 128 + stopped_by if stopped_by else 0


@contextmanager
def uploading_on_failure(files: Checkpoints | None) -> Iterator[None]:
    """The checkpoints that are on their way to a bucket get a little time to arrive."""
    try:
        yield
    except Exception:
        if files and (unsent := files.finish(lambda: True)):
            warn(unsent)
        raise


def plain_loader(config: Config, device: torch.device, request: StopRequest | None = None) -> DataLoader[Any]:
    data = build("data", config.data)
    is_stream = isinstance(data, IterableDataset)
    return DataLoader(
        data,
        batch_size=config.batch_size,
        sampler=None if is_stream else sampler_of(data, config.seed),
        collate_fn=streams.collate_without_keys if is_stream else None,
        num_workers=config.workers,
        # A worker that lasts has a copy of the stream, which set_epoch does not reach.
        persistent_workers=config.workers > 0 and not is_stream,
        worker_init_fn=request.shield_worker if request else None,
        # Python 3.14 would use a fork server, which dies of the job's SIGTERM and takes the workers with it.
        multiprocessing_context="fork" if config.workers and sys.platform == "linux" else None,
        pin_memory=device.type == "cuda",
    )


def key_of_samples(plain: DataLoader[Any]) -> Callable[[Any], Any] | None:
    return streams.key_of if isinstance(plain.dataset, IterableDataset) else None


def make_loader(config: Config, launch: Launch, device: torch.device, request: StopRequest) -> ledger.LedgerLoader[Any]:
    plain = plain_loader(config, device, request)
    key_of = key_of_samples(plain)
    if config.replay:
        return ledger.replay(
            plain,
            config.replay,
            start=launch.step,
            stop=config.stop,
            into=config.run_dir,
            key_of=key_of,
            exact=config.exact,
        )
    assert config.run_dir is not None
    return ledger.record(
        plain,
        config.run_dir,
        accumulate=config.accumulate,
        seed=config.seed,
        seeding=config.seeding,
        exclude=launch.exclude,
        resume=config.resume,
        key_of=key_of,
        # DDP needs as many batches on every rank.
        uneven="stop" if isinstance(plain.dataset, IterableDataset) else "warn",
    )


def sampler_of(data: Any, seed: int) -> DistributedSampler[int]:
    return data.sampler(seed) if isinstance(data, Mixture) else DistributedSampler(data, seed=seed)


def batches(loader: ledger.LedgerLoader[Any], config: Config) -> Iterator[Any]:
    if config.replay:
        yield from loader.forever()
    elif config.stop is None or loader.step < config.stop:
        while loader.epoch < config.epochs:
            if isinstance(loader.dataset, IterableDataset):
                streams.begin_epoch(loader, config.seed)
            yield from loader
