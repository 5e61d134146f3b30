"""What it costs to take each sample's loss from the autograd graph, as a share of a real step."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, duration
from benchmarks.processes import alone
from benchmarks.watched import end_watching
from benchmarks.workspace import Workspace
from ledger.losses.taker import LossTaker

_WARM_UP, _LIMIT = 3, 0.01
_IMAGES, _SEQUENCES, _TOKENS, _VOCABULARY = 32, 8, 128, 4096

Rows = list[dict[str, Tensor]]


class _Classifier(nn.Sequential):
    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for before, after in (3, 32), (32, 64), (64, 128):
            layers += nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)
        super().__init__(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        return {"loss": nn.functional.cross_entropy(super().forward(images), labels)}


def _images(steps: int) -> tuple[nn.Module, Rows, int]:
    rows = [{"images": torch.randn(3, 32, 32), "labels": torch.randint(10, ())} for _ in range(steps * _IMAGES)]
    return _Classifier(), rows, _IMAGES


def _language(steps: int) -> tuple[nn.Module, Rows, int]:
    # Imported here, so that Transformers is in no other benchmark's baseline.
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=_VOCABULARY, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    rows = []
    for tokens in torch.randint(_VOCABULARY, (steps * _SEQUENCES, _TOKENS)):
        is_text = torch.arange(_TOKENS) < torch.randint(_TOKENS // 2, _TOKENS + 1, ())
        rows.append({"input_ids": tokens, "attention_mask": is_text.long(), "labels": tokens.where(is_text, -100)})
    return GPT2LMHeadModel(config), rows, _SEQUENCES


def _watched(path: Path, model: nn.Module, rows: Rows, batch_size: int) -> None:
    ledger.watch(path)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    for batch in DataLoader(rows, batch_size, shuffle=True):  # type: ignore[arg-type, var-annotated]
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    end_watching(path)


def _with_trainer(path: Path, model: nn.Module, rows: Rows, batch_size: int) -> None:
    from transformers import TrainingArguments

    from ledger.integrations.transformers import LedgerTrainer

    arguments = TrainingArguments(
        str(path),
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    with redirect_stdout(StringIO()):
        LedgerTrainer(model, arguments, train_dataset=rows).train()


def figures(workspace: Workspace) -> Iterator[Figure]:
    yield from alone(_all_figures, workspace)


def _all_figures(workspace: Workspace) -> list[Figure]:
    """The watched jobs come last, since their hooks stay in the process."""
    found = []
    for way, train in ("`LedgerTrainer`", _with_trainer), ("`ledger run`", _watched):
        for what, make in ("an image classifier", _images), ("a language model", _language):
            taking, step = _measure(workspace.folder(), make, train, workspace.sizes.loss_steps)
            share, beside = taking / step, f"{duration(taking)} of a step of {duration(step)}"
            found.append(Figure(f"{what} under {way}", f"{share:.2%}", beside, f"< {_LIMIT:.0%}", share < _LIMIT))
    return found


class _Stopwatch:
    """The training thread's time in a `LossTaker`. Two jobs' times would differ by more than that through noise."""

    def __init__(self) -> None:
        self._spent = 0.0
        self.marks: list[tuple[float, float]] = []
        """At each forward pass: the time spent in the taker so far, and in all."""

    def mark(self, *_: Any) -> None:
        self.marks.append((self._spent, time.thread_time()))

    @contextmanager
    def _running(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._spent += time.thread_time() - began

    def attached(self) -> Any:
        results = LossTaker.results

        def timed_results(*args: Any, **options: Any) -> Iterator[Any]:
            with self._running():  # also while the caller writes each result to the record
                yield from results(*args, **options)

        note, take = map(self._running(), (LossTaker.note, LossTaker.take))
        return patch.multiple(LossTaker, note=note, take=take, results=timed_results)


def _measure(
    path: Path, make: Callable[[int], tuple[nn.Module, Rows, int]], train: Callable[..., None], steps: int
) -> tuple[float, float]:
    """The mean seconds of a step in the taker, and in all."""
    torch.manual_seed(0)
    model, rows, batch_size = make(_WARM_UP + steps + 1)
    stopwatch = _Stopwatch()
    model.register_forward_pre_hook(stopwatch.mark)
    with stopwatch.attached():
        train(path, model, rows, batch_size)
    recorded = ledger.open(path).metrics("loss")["values"].combine_chunks().flatten()
    expect("the samples with a loss of their own", int(np.isfinite(recorded.to_numpy()).sum()), len(rows))
    taking, step = np.diff(stopwatch.marks[_WARM_UP:], axis=0).mean(0)
    return float(taking), float(step)
