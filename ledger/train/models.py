"""A small model for the datasets of `data.py`."""

from torch import nn


class MLP(nn.Sequential):
    def __init__(self, features: int = 64, hidden: int = 128, classes: int = 10, dropout: float = 0.1) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Linear(features, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, classes),
        )
