"""What a loader's settings say about the samples that it is meant to give. An audit holds the record against that."""

from dataclasses import dataclass

from ledger.format.documents import Count


@dataclass(frozen=True)
class Sampling:
    """The fields are the keys of JSON. None stands for what the sampler or the stream does not show."""

    shuffles: bool | None = None
    each_once: bool | None = None
    """Whether the ranks' samplers together give each sample once an epoch. False if they draw with replacement."""
    chooses: bool = False
    """Whether the sampler was told which samples to give, as by a list of indices or by weights."""
    replicas: Count | None = None
    """The number of ranks among which the sampler splits the data."""
    workers: Count = 0
    sources: tuple[tuple[str, Count], ...] = ()
    """The class and the length of each part of a `ConcatDataset`."""
    names: tuple[str, ...] = ()
    """Under a `MixtureSampler`, those of the parts."""
    weights: tuple[tuple[Count, tuple[float, ...]], ...] = ()
    """And their weights, each set with the sample from which it holds."""
    is_one_of_several: bool = False
    """Whether a watched job had built a loader on another dataset too."""
