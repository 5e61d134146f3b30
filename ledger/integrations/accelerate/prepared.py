"""A recorded loader that acts as one which `accelerator.prepare` has made."""

import json
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device

from ledger import LedgerLoader
from ledger.errors import LedgerError, disk
from ledger.format.atomic import atomic_file
from ledger.integrations.common.accelerate_dealing import (
    dealing_of,
    deepspeed_config,
    load_as_accelerate,
    set_dataset_epoch,
)
from ledger.loader.framework import FrameworkDriver

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_UNSUPPORTED = {
    "batch_sampler": "skip_first_batches would skip batches a second time, since load_state has already put the "
    "loader where the checkpoint was saved. Leave it out. (Nothing else needs the batch_sampler of this loader.)",
    **dict.fromkeys(
        ("track", "advance"),
        "accelerator.accumulate has to know which batch is an epoch's last, so nothing may read ahead of a "
        "prepared loader. Iterate over it directly; its workers load ahead.",
    ),
}


def prepare(accelerator: Accelerator, loader: LedgerLoader[Any]) -> "_Prepared":
    """What `accelerator.prepare` is to a plain loader, for one from `ledger.record` or `ledger.replay`.

    The result has the loader's members. Its batches are on the accelerator's device, `accumulate` steps at
    an epoch's end, and `save_state` and `load_state` include its state.
    """
    driver = FrameworkDriver(loader, "The loader given to prepare")
    deepspeed = deepspeed_config(accelerator)
    steps = deepspeed.get("gradient_accumulation_steps", "auto")  # a number there takes the place of Accelerate's
    dealing = dealing_of(accelerator, loader, is_prepared=driver.is_torch_loader)
    driver.deal(dealing)
    steps = accelerator.gradient_accumulation_steps if steps == "auto" else steps
    if accumulates := steps > 1:  # otherwise the loop may accumulate by itself
        driver.declare_accumulation("gradient_accumulation_steps", steps)
    if dealing.shard.world_size < accelerator.num_processes and driver.world_size not in (1, dealing.shard.world_size):
        raise LedgerError(
            f"The loader is split among {driver.world_size} ranks, and the accelerator has {dealing.shard.world_size} "
            "data-parallel ones. Give the loader no group= and no DistributedSampler, and the ledger splits it."
        )
    if deepspeed.get(_MICRO_BATCH) == "auto" and loader.batch_size is not None:
        deepspeed[_MICRO_BATCH] = loader.batch_size  # Accelerate reads it only from a loader that it prepares itself
    driver.draw_as_plain()
    driver.take_losses()
    load_as_accelerate(accelerator, driver)
    registered = _registered.setdefault(accelerator, {})
    if driver.identity not in registered:
        registered[driver.identity] = _Registered(accelerator, number=len(registered))
    registered[driver.identity].steps = _Steps(accelerator, driver, accumulates)
    return _Prepared(accelerator, driver, registered[driver.identity].steps)


class _Steps:
    """Keeps the loader's steps and those of `accelerator.accumulate` the same."""

    def __init__(self, accelerator: Accelerator, driver: FrameworkDriver, accumulates: bool) -> None:
        self._accelerator: Accelerator = weakref.proxy(accelerator)
        self.driver, self._accumulates = driver, accumulates
        self._count: int | None = None
        """`accelerator.step` when the loop got its batch. It moves each time that the loop enters `accumulate`."""

    def begin_batch(self) -> None:
        accelerator, driver = self._accelerator, self.driver
        self._count, each = accelerator.step, accelerator.gradient_accumulation_steps
        if self._accumulates and driver.had_last and not accelerator.gradient_state.sync_with_dataloader:
            driver.decide_step(driver.batches_in_step >= each)

    def settle(self) -> None:
        """Take on what `accumulate` has done with the batch, if the loop has entered it."""
        accelerator = self._accelerator
        if self._count in (None, accelerator.step) or not self._accumulates:
            return
        each = accelerator.gradient_accumulation_steps
        if accelerator.step // each > self._count // each and not accelerator.sync_gradients:
            raise LedgerError(
                f"The loop has entered accelerator.accumulate {accelerator.step - self._count} times for one batch, "
                f"and a step has {each}, so the optimizer steps in the middle of a batch. Enter it once for each "
                "batch, with all the models."
            )
        self.driver.follow_accumulation(each)
        self.driver.decide_step(accelerator.sync_gradients)

    def end_batch(self) -> None:
        try:
            self.settle()
        finally:
            self._count = None

    def state_dict(self) -> dict[str, str]:
        self.settle()
        return self.driver.state_at_last_step()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.driver.restore(state)
        self.follow_loader()

    def follow_loader(self) -> None:
        self._count, self._accelerator.step = None, self.driver.microbatch


class _Registered:
    """What `save_state` and `load_state` call for a loader's state.

    Accelerate cannot unregister an object, and `load_state` wants a file for each. So a loader that is made anew, as
    under `find_executable_batch_size`, takes over the object of the one that it replaces.

    Accelerate saves rank 0's state and gives it to all. Under `local=True` each rank has a state of its own, so the
    others write theirs to files beside it. They are not gathered, since a job may call `save_state` on rank 0 alone.
    """

    steps: _Steps

    def __init__(self, accelerator: Accelerator, number: int) -> None:
        self._file_name = f"ledger_{number}_rank_{accelerator.process_index}.json"
        self._own: dict[str, str] | None = None
        """This rank's own state in the checkpoint that is being loaded."""
        accelerator.register_for_checkpointing(self)
        if accelerator.process_index:
            accelerator.register_save_state_pre_hook(self._save_own)
            accelerator.register_load_state_pre_hook(self._read_own)

    def _save_own(self, models: object, weights: object, folder: str) -> None:
        if self.steps.driver.is_local:
            path, state = Path(folder, self._file_name), self.state_dict()
            with disk("write", path), atomic_file(path) as file:
                file.write(json.dumps(state).encode())

    def _read_own(self, models: object, folder: str) -> None:
        path, self._own = Path(folder, self._file_name), None
        if not self.steps.driver.is_local:
            return
        try:
            self._own = json.loads(path.read_bytes() or b"null")
        except FileNotFoundError:
            raise LedgerError(
                f"{path} is missing, and a local=True loader has a state of its own on each rank. Call save_state on "
                "every rank. To go on from rank 0's position and seed all the same, create that file empty."
            ) from None
        except (OSError, ValueError) as error:
            raise LedgerError(f"Cannot read {path}: {error}. Resume from a checkpoint that is whole.") from error

    def state_dict(self) -> dict[str, str]:
        return self.steps.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps.load_state_dict(self._own or state)


_registered: weakref.WeakKeyDictionary[Accelerator, dict[str, _Registered]] = weakref.WeakKeyDictionary()


class _Prepared(DataLoaderStateMixin):  # type: ignore[misc]
    """The loader as `prepare` returns it. It is no `DataLoader`, so `accelerator.prepare` passes it through."""

    def __init__(self, accelerator: Accelerator, driver: FrameworkDriver, steps: _Steps) -> None:
        self._accelerator, self._driver, self._steps = accelerator, driver, steps
        self.gradient_state = accelerator.gradient_state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _UNSUPPORTED:
            raise LedgerError(_UNSUPPORTED[name])
        return getattr(self._driver.loader, name)

    def __len__(self) -> int:
        return len(self._driver.loader)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._driver.loader.__exit__(*error)

    def __iter__(self) -> Iterator[Any]:
        set_dataset_epoch(self._driver)
        return self._deliver(iter(self._driver.loader))

    def forever(self) -> Iterator[Any]:
        return self._deliver(self._driver.loader.forever())

    def state_dict(self) -> dict[str, str]:
        return self._steps.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps.load_state_dict(state)

    def start_at(self, epoch: int, batch: int, step: int) -> None:
        self._driver.loader.start_at(epoch, batch, step)
        self._steps.follow_loader()

    def _become_active(self) -> None:
        """Be the loader that `accumulate` and `gather_for_metrics` ask about the epoch's end."""
        self.begin()
        # gather_for_metrics would cut off the padding of a whole epoch, which is wrong after a resume on another shape.
        self.remainder = -1

    def _deliver(self, batches: Iterator[Any]) -> Iterator[Any]:
        accelerator, driver = self._accelerator, self._driver
        self._become_active()
        try:
            for batch in batches:
                if self.gradient_state.active_dataloader is not self:  # a validation loader was left by `break`
                    self.end()
                    self._become_active()
                # A recorded pass may have been left in the middle of a step, which must not end in the replay either.
                self.end_of_dataloader = driver.had_last and not (driver.replays and driver.step_goes_on)
                self._steps.begin_batch()
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
                self._steps.end_batch()
        except GeneratorExit:  # after a `break`, the accelerator's step goes on in the next epoch
            with suppress(LedgerError):
                self._steps.end_batch()
            raise
        finally:
            self.end()
