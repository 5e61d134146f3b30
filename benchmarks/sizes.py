"""How large each benchmark is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    samples: int
    """The usual dataset. The large figures have ten times as many samples, or ten epochs of these."""
    rounds: int
    loop_samples: int
    loop_rounds: int
    training_epochs: int
    training_rounds: int
    world_size: int
    shuffled: tuple[int, ...]
    shuffle_draws: int
    tiny_epochs: int
    attempts: int
    gather_ranks: int
    gather_steps: int
    journal_bytes: int
    label_seeds: int
    label_settings: int
    loss_steps: int
    interface_steps: int
    plants: int
    """The planted causes of each kind."""
    plant_reach: int
    stream_samples: int
    stream_rounds: int
    upload_seconds: float


FULL = Sizes(
    samples=10**7,
    rounds=3,
    loop_samples=2**17,
    loop_rounds=12,
    training_epochs=30,
    training_rounds=6,
    world_size=8,
    shuffled=(10**6, 10**8, 10**10),
    shuffle_draws=200_000,
    tiny_epochs=10_000,
    attempts=100,
    gather_ranks=1024,
    gather_steps=300,
    journal_bytes=350_000_000,
    label_seeds=5,
    label_settings=5,
    loss_steps=60,
    interface_steps=200,
    plants=12,
    plant_reach=100,
    stream_samples=16_000,
    stream_rounds=4,
    upload_seconds=900,
)
TOY = Sizes(
    samples=10_000,
    rounds=1,
    loop_samples=600,
    loop_rounds=1,
    training_epochs=1,
    training_rounds=1,
    world_size=2,
    shuffled=(10**4, 10**10),
    shuffle_draws=1000,
    tiny_epochs=20,
    attempts=3,
    gather_ranks=8,
    gather_steps=3,
    journal_bytes=100_000,
    label_seeds=1,
    label_settings=1,
    loss_steps=1,
    interface_steps=1,
    plants=1,
    plant_reach=10,
    stream_samples=200,
    stream_rounds=1,
    upload_seconds=5,
)
