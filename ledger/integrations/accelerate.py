"""Accelerate: `loader = prepare(accelerator, ledger.record(...))`."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from ledger import LedgerLoader
from ledger.errors import LedgerError
from ledger.integrations._common import check_accumulation, set_dataset_epoch
from ledger.integrations._extras import extra
from ledger.loader.framework import FrameworkDriver

with extra("accelerate"):
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.utils import send_to_device

__all__ = ["prepare"]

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
    an epoch's end, and `save_state` and `load_state` include its position.
    """
    driver = FrameworkDriver(loader, "The loader given to prepare")
    check_accumulation(driver, "gradient_accumulation_steps", accelerator.gradient_accumulation_steps)
    for setting in "split_batches", "dispatch_batches":
        if getattr(accelerator, setting):
            raise LedgerError(
                f"{setting}=True has Accelerate divide batches among ranks, and the ledger gives each rank its "
                "own. Leave it off, and set the loader's batch size to that of one rank."
            )
    if not accelerator.gradient_state.sync_with_dataloader and (driver.length or 0) % driver.accumulate:
        raise LedgerError(
            f"With sync_with_dataloader=False, a step of {driver.accumulate} batches would span two epochs of "
            f"{driver.length}, and a ledger's step ends with its epoch. Leave it at True."
        )
    mesh = accelerator.parallelism_config
    if mesh is not None and driver.world_size not in (1, mesh.data_parallel_size):
        raise LedgerError(
            f"The loader is split among {driver.world_size} ranks, and the accelerator has {mesh.data_parallel_size} "
            "data-parallel ones. Pass their process group to ledger.record as group=."
        )
    prepared = _Prepared(accelerator, driver)
    accelerator.register_for_checkpointing(prepared)
    return prepared


class _Prepared(DataLoaderStateMixin):  # type: ignore[misc]
    """It is no `DataLoader`, so `accelerator.prepare` passes it through."""

    def __init__(self, accelerator: Accelerator, driver: FrameworkDriver) -> None:
        self._accelerator, self._driver = accelerator, driver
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
        return self._driver.state_at_last_step()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._driver.restore(state)
        self._accelerator.step = self._driver.microbatch  # its count of batches towards the next step

    def _deliver(self, batches: Iterator[Any]) -> Iterator[Any]:
        accelerator, driver = self._accelerator, self._driver
        self.begin()
        # gather_for_metrics would cut the padding off the last ranks' samples, and ours is spread over the ranks.
        self.remainder = -1
        try:
            for batch in batches:
                if self.gradient_state.active_dataloader is not self:  # a validation loader was left by `break`
                    self.end()
                    self.begin()
                    self.remainder = -1
                self.end_of_dataloader = driver.had_last
                current, counted = driver.loader.current, accelerator.step
                ends_step = current is not None and current.ends_step
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
                if accelerator.step != counted:
                    remedy = "Enter accelerator.accumulate once for each batch, and leave an epoch only after a step."
                    driver.check_step(ends_step, accelerator.sync_gradients, remedy)
        finally:
            self.end()
