"""Knowing a loop that fetches its next batch between the forward and the backward pass, as nanoGPT's does.

Such a loop turns to a batch before another leaves the loader. Only autograd's count of operations shows that.
"""

import msgspec


class LateFetch(msgspec.Struct, frozen=True):
    """The counts at the latest events. Each event gives a new one."""

    at_batch: int = 0
    at_backward: int = 0
    before_batch: int = 0
    """The operations from the event before the latest batch to that batch."""
    forward: int = 0
    """The same for the latest backward pass, if the loop fetches late. Otherwise 0."""

    def after_batch(self, operations: int, is_first: bool) -> "LateFetch":
        before = 0 if is_first else operations - max(self.at_batch, self.at_backward)
        return LateFetch(operations, self.at_backward, before, self.forward)

    def after_backward(self, operations: int) -> "LateFetch":
        is_late = operations - self.at_batch < self.before_batch
        return LateFetch(self.at_batch, operations, 0, self.before_batch * is_late)

    def has_made_forward(self, operations: int) -> bool:
        """Since the backward pass. Arithmetic on the loss is far less than a forward pass."""
        return 4 * (operations - self.at_backward) >= 3 * self.forward
