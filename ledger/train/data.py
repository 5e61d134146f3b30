"""Small datasets. All augment from torch's global generator, and the ledger makes that repeat."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, get_worker_info

from ledger import LedgerError, MixtureSampler, unseen

Sample = tuple[torch.Tensor, torch.Tensor]


class Synthetic(Dataset[Sample]):
    """Points around one centre per class, with fresh noise each time they are loaded.

    Another `seed` gives other points around the same centres.
    """

    def __init__(
        self, samples: int = 4096, features: int = 64, classes: int = 10, noise: float = 0.5, seed: int = 0
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        centres = 0.4 * torch.randn(classes, features, generator=generator)
        if seed:
            generator.manual_seed(seed)
        self.targets = torch.randint(classes, (samples,), generator=generator)
        self.points = centres[self.targets] + torch.randn(samples, features, generator=generator)
        self.noise = noise

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> Sample:
        point = self.points[index]
        return point + self.noise * torch.randn_like(point), self.targets[index]


class SyntheticStream(IterableDataset[tuple[torch.Tensor, torch.Tensor, str]]):
    """The same points as a stream, with keys. All ranks and workers shuffle alike, and each takes its share."""

    def __init__(
        self, samples: int = 4096, features: int = 64, classes: int = 10, noise: float = 0.5, seed: int = 0
    ) -> None:
        self.points = Synthetic(samples, features, classes, noise)
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, str]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.points))[self.rank :: self.ranks]
        worker = get_worker_info()
        for index in order[worker.id :: worker.num_workers] if worker else order:
            if unseen(key := f"point-{index}"):
                yield *self.points[index], key


class Mixture(ConcatDataset[Sample]):
    """Named datasets that the trainer mixes by their weights. An epoch has `samples` of them."""

    def __init__(self, sources: Mapping[str, Dataset[Sample]], weights: Mapping[str, float], samples: int) -> None:
        if not (isinstance(sources, Mapping) and isinstance(weights, Mapping) and sources.keys() == weights.keys()):
            raise LedgerError(
                f"data.sources has {_names(sources)}, and data.weights has {_names(weights)}. Give each source a "
                "weight under its name. A weight of 0 leaves one out."
            )
        super().__init__(sources.values())
        self.weights, self.epoch_size = {name: weights[name] for name in sources}, samples

    def sampler(self, seed: int) -> MixtureSampler:
        return MixtureSampler(self, self.weights, self.epoch_size, seed=seed)


def _names(given: object) -> str:
    return ", ".join(map(str, given)) if isinstance(given, Mapping) and given else "no names"


class Digits(Dataset[Sample]):
    """scikit-learn's handwritten digits, each moved by up to `shift` pixels and with noise added."""

    def __init__(self, shift: int = 1, noise: float = 0.05) -> None:
        try:
            from sklearn.datasets import load_digits
        except ImportError as error:
            raise LedgerError(
                "the digits need scikit-learn. Install the `digits` extra, or `pip install scikit-learn`."
            ) from error
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32) / 16
        self.padded = torch.nn.functional.pad(images, [shift] * 4)
        self.targets = torch.tensor(digits.target, dtype=torch.int64)
        self.shift, self.noise = shift, noise

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> Sample:
        top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
        image = self.padded[index, top : top + 8, left : left + 8]
        return image + self.noise * torch.randn_like(image), self.targets[index]


class MislabelledDigits(Digits):
    """The digits as they are, with a wrong label for some share of them. `wrong` has the indices of those."""

    def __init__(self, share: float = 0.02, seed: int = 0, shift: int = 0, noise: float = 0.05) -> None:
        super().__init__(shift, noise)
        rng = np.random.default_rng(seed)
        self.wrong = sorted(rng.choice(len(self), round(share * len(self)), replace=False).tolist())
        self.targets[self.wrong] = (self.targets[self.wrong] + torch.tensor(rng.integers(1, 10, len(self.wrong)))) % 10
