"""An ordinary training script, which knows nothing of the ledger. `make demo` records it from outside:

    ledger run runs/a -- torchrun --standalone --nproc-per-node 2 examples/plain_training.py

It needs scikit-learn for the handwritten digits. One of its samples is spoilt, and makes the loss jump.
"""

import hashlib
import os
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

SPOILT = 1234


class Digits(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        pixels, self.labels = load_digits(return_X_y=True)
        self.pixels = torch.tensor(pixels, dtype=torch.float32) / 16
        self.pixels[SPOILT] *= -255

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels[index] + 0.05 * torch.randn(64), self.labels[index]


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    digits = Digits()
    sampler: DistributedSampler[int] = DistributedSampler(digits)
    loader = DataLoader(digits, batch_size=16, sampler=sampler)
    layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for pixels, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    if os.environ["RANK"] == "0":
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        print(f"finished, weights sha256 {hashlib.sha256(weights).hexdigest()}")
    time.sleep(0.2)  # torch aborts if Python ends while gloo's thread is still letting go of the last collective
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
