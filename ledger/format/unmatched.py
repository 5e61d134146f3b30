"""Why a batch has no loss for each sample, although the ledger has looked for one."""

from enum import IntEnum

from ledger.format.extras import BY_KEY

UNMATCHED = "unmatched" + BY_KEY
"""The name of a row of `metrics` whose value is a `Why`. With that ending, no query shows it."""


class Why(IntEnum):
    """The numbers are part of the format."""

    UNKNOWN, SEVERAL, UNMATCHED, ALIKE = 1, 2, 3, 4

    @property
    def sentence(self) -> str:
        return {
            Why.UNKNOWN: "it is fused or compiled, or is no cross-entropy, squared error or Huber loss",
            Why.SEVERAL: "it is a sum of several losses, as under mixup",
            Why.UNMATCHED: "the ledger found a loss function, but not its targets among the batch's arrays",
            Why.ALIKE: "its targets are too much alike to show which row is which sample's",
        }[self]
