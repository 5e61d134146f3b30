"""One epoch of one classifier through each interface. Without a path, a job is the plain one."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ledger
from benchmarks.watched import end_watching

Rows = list[dict[str, Tensor]]
Place = Path | str | None
Job = Callable[[nn.Module, Rows, str, Place], None]
"""It takes the model, the data, the device and the run's path."""
BATCH_SIZE, _RATE = 32, 1e-3


class _WithLoss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.cross_entropy(self.net(inputs), labels)}


class _Stream(IterableDataset[dict[str, Any]]):
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row | {"__key__": str(index)} for index, row in enumerate(self._rows))


def _loader(rows: Any, device: str, **settings: Any) -> DataLoader[Any]:
    sampler = None if isinstance(rows, IterableDataset) else DistributedSampler(rows, 1, 0)
    return DataLoader(rows, BATCH_SIZE, sampler=sampler, pin_memory=device == "cuda", **settings)


def _recorded(loader: DataLoader[Any], path: Place) -> Any:
    return nullcontext(loader) if path is None else ledger.record(loader, path)


def own_loop(net: nn.Module, rows: Any, device: str, path: Place) -> None:
    optimizer = torch.optim.SGD(net.to(device).parameters(), _RATE)
    with _recorded(_loader(rows, device), path) as loader:
        for batch in loader:
            inputs, labels = (batch[name].to(device, non_blocking=True) for name in ("inputs", "labels"))
            losses = nn.functional.cross_entropy(net(inputs), labels, reduction="none")
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            if path is not None:
                loader.log(loss=losses)


def stream(net: nn.Module, rows: Rows, device: str, path: Place) -> None:
    own_loop(net, _Stream(rows), device, path)


def watched(net: nn.Module, rows: Rows, device: str, path: Place) -> None:
    if path is not None:
        ledger.watch(path)
    own_loop(net, rows, device, None)
    if path is not None:
        end_watching(Path(path))


def lightning(net: nn.Module, rows: Rows, device: str, path: Place) -> None:
    import lightning.pytorch as pl

    from ledger.integrations.lightning import LedgerCallback

    class Module(_WithLoss, pl.LightningModule):
        def training_step(self, batch: dict[str, Tensor]) -> Any:
            return self(**batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), _RATE)

    callbacks = [] if path is None else [LedgerCallback()]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, **quiet)
    with _recorded(_loader(rows, device), path) as loader, redirect_stdout(StringIO()):
        trainer.fit(Module(net), loader)


def accelerate(net: nn.Module, rows: Rows, device: str, path: Place) -> None:
    from accelerate import Accelerator

    from ledger.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=device == "cpu")
    model, optimizer = accelerator.prepare(_WithLoss(net), torch.optim.SGD(net.parameters(), _RATE))
    with _recorded(_loader(rows, device), path) as loader:
        prepared = accelerator.prepare(loader) if path is None else prepare(accelerator, loader)
        for batch in prepared:
            accelerator.backward(loss := model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if path is not None:
                prepared.log(loss=loss)


def transformers(net: nn.Module, rows: Rows, device: str, path: Place) -> None:
    from transformers import Trainer, TrainingArguments

    from ledger.integrations.transformers import LedgerTrainer

    arguments = TrainingArguments(
        os.curdir,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        optim="sgd",
        save_strategy="no",
        use_cpu=device == "cpu",
        disable_tqdm=True,
    )
    kind, options = (Trainer, {}) if path is None else (LedgerTrainer, {"ledger_dir": path})
    with redirect_stdout(StringIO()):
        kind(_WithLoss(net), arguments, train_dataset=rows, **options).train()


def keras(net: nn.Module, rows: Rows, device: str, path: Place) -> None:
    import keras

    from ledger.integrations.keras import LedgerCallback

    model = keras.Sequential([keras.layers.TorchModuleWrapper(net)])
    model.compile(keras.optimizers.SGD(_RATE), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model(rows[0]["inputs"][None])  # this builds it
    with _recorded(_loader([(row["inputs"], row["labels"]) for row in rows], device), path) as loader:
        model.fit(loader, shuffle=False, verbose=0, callbacks=[] if path is None else [LedgerCallback(loader)])
