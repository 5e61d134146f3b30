"""Small real training jobs, each with one planted cause of a loss spike."""

import copy
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ledger
from ledger.train.data import Digits

ONE, SEVERAL, EARLIER, RATE, FAULT = KINDS = (
    "one bad sample",
    "several bad samples",
    "an earlier sample",
    "too high a learning rate",
    "a fault that does not repeat",
)
MODELS = "mlp", "cnn", "characters"
SKIPPED = 200
"""The batches that the usual remedy passes over. The data lasts for that, so that no sample comes twice."""
_WARM_UP, _AFTERMATH, _CHECKPOINT_EVERY = 40, 20, 10
_WINDOW, _ALPHABET, _LEVELS = 48, 128, 15


class _Quantiser(nn.Module):
    """Quantisation-aware training: it observes the inputs' range from the start, and rounds once it is switched on."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = False
        self.largest = nn.Buffer(torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        self.largest = torch.maximum(self.largest, images.max())
        unit = self.largest / _LEVELS
        return (images / unit).round() * unit if self.is_on else images


class _Characters(nn.Module):
    """Predicts each character from the three before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_ALPHABET, 12)
        self.head = nn.Sequential(nn.Linear(36, 32), nn.ReLU(), nn.Linear(32, _ALPHABET))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.embedding(text.unfold(1, 3, 1)).flatten(2))


@cache
def _digits() -> tuple[Tensor, Tensor]:
    digits = Digits(shift=0)
    return digits.padded[:, None], digits.targets


@cache
def _text() -> Tensor:
    """The language reference that comes with Python."""
    return torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))


@dataclass(frozen=True)
class Checkpoint:
    model: dict[str, Any]
    optimizer: dict[str, Any]
    data: dict[str, Any]


class PlantedJob:
    """One pass over its data. The cause is planted at step `planted_at`, and acts within `reach` steps."""

    def __init__(self, model: str, kind: str, seed: list[int], reach: int) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._model, self.kind, self._seed = model, kind, int(rng.integers(2**31))
        self._is_text = model == "characters"
        self.batch_size = 8 if self._is_text else 16
        self.planted_at = _WARM_UP + reach + int(rng.integers(_CHECKPOINT_EVERY))
        delay = int(rng.integers(1, reach + 1)) if kind == EARLIER and not self._is_text else 0
        self._quantised_from = self.planted_at + delay if delay else None
        self.stop = self.planted_at + delay + _AFTERMATH
        self._rate_factor = self._between(20, 200) if kind == RATE else 1.0
        self._fault_size = self._between(1, 4) if kind == FAULT else 0.0

        torch.manual_seed(self._seed)
        self._data = self._sound_data((self.stop + SKIPPED + 1) * self.batch_size)
        batch = list(self.loader().sampler)[self.planted_at * self.batch_size :][: self.batch_size]
        count = {ONE: 1, SEVERAL: int(rng.integers(2, 6)), EARLIER: 1}.get(kind, 0)
        self.guilty: list[int] = sorted(rng.choice(batch, count, replace=False).tolist())
        for index in self.guilty:
            self._spoil(index)

    def loader(self) -> DataLoader[Any]:
        return DataLoader(self._data, self.batch_size, sampler=DistributedSampler(self._data, 1, 0, seed=self._seed))

    def train(
        self,
        loader: ledger.LedgerLoader[Any],
        start: Checkpoint | None,
        saved: dict[int, Checkpoint] | None = None,
    ) -> float:
        """Returns the last step's loss. Only the first launch gives `saved` to fill, and only it has the fault."""
        model, optimizer = self._learner(start)
        rate = optimizer.defaults["lr"]
        for inputs, targets, weights in loader.forever():
            assert loader.current is not None
            step = loader.current.step
            if saved is not None and step == self.planted_at and self._fault_size:
                for parameter in model.parameters():
                    parameter.data += self._fault_size * parameter.data.std() * torch.randn_like(parameter)
            optimizer.param_groups[0]["lr"] = rate * (self._rate_factor if step >= self.planted_at else 1)
            if self._quantised_from is not None:
                model[0].is_on = step >= self._quantised_from
            losses = self._losses(model(inputs), targets)
            loader.log(loss=losses)
            optimizer.zero_grad()
            (losses * weights).mean().backward()
            optimizer.step()
            if saved is not None and (step + 1) % _CHECKPOINT_EVERY == 0:
                states = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
                saved[step + 1] = Checkpoint(*states, loader.state_dict())
            if step + 1 == self.stop:
                break
        return losses.mean().item()

    def _between(self, low: float, high: float) -> float:
        return float(np.exp(self._rng.uniform(np.log(low), np.log(high))))

    def _sound_data(self, length: int) -> TensorDataset:
        if self._is_text:
            windows = _text().unfold(0, _WINDOW + 3, _WINDOW)
            rows = windows[torch.randperm(len(windows))[:length]]
            return TensorDataset(rows[:, :-1].clone(), rows[:, 3:].clone(), torch.ones(len(rows)))
        images, labels = _digits()
        drawn = torch.randint(len(labels), (length,))
        return TensorDataset(images[drawn] + 0.05 * torch.randn(length, 1, 8, 8), labels[drawn], torch.ones(length))

    def _spoil(self, index: int) -> None:
        inputs, targets, weights = self._data.tensors
        if self.kind == EARLIER and self._is_text:  # its own loss is ordinary, and momentum carries its gradient on
            weights[index] = self._between(100, 400)
        elif self.kind == EARLIER:  # one hot pixel, which widens the quantiser's range
            inputs[index].view(-1)[self._rng.integers(64)] = self._between(20, 40)
        elif self._is_text:  # binary data among the text
            noise = torch.randint(_ALPHABET, (_WINDOW + 3,))
            inputs[index], targets[index] = noise[:-1], noise[3:]
        else:  # an image that was not scaled, under a wrong label
            inputs[index] *= self._between(8, 32)
            targets[index] = (targets[index] + self._rng.integers(1, 10)) % 10

    def _learner(self, start: Checkpoint | None) -> tuple[nn.Sequential, torch.optim.Optimizer]:
        torch.manual_seed(self._seed)
        optimizer: torch.optim.Optimizer
        if self._model == "mlp":
            model = nn.Sequential(_Quantiser(), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
            optimizer = torch.optim.Adam(model.parameters(), 0.005)
        elif self._model == "cnn":
            model = nn.Sequential(_Quantiser(), nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
            optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        else:
            model = nn.Sequential(_Characters())
            optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
        if start:
            model.load_state_dict(start.model)
            optimizer.load_state_dict(copy.deepcopy(start.optimizer))  # it would train the checkpoint's own tensors
        return model, optimizer

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        each = nn.functional.cross_entropy(
            logits.flatten(0, -2), targets.flatten(), reduction="none", label_smoothing=0 if self._is_text else 0.1
        )
        return each.view(len(targets), -1).mean(1)
