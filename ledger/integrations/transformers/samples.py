"""Each token's loss from a causal language model's output, for a loss whose graph does not show it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ledger.errors import LedgerError
from ledger.integrations.common.helpers import whole

IGNORED_LABEL = -100
# Logits are the largest tensor of a step, so only so many are copied to float32 at a time.
_TOKENS_AT_A_TIME = 1024

Give = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Takes the losses, their targets, and which of them count."""


@contextmanager
def token_losses(model: torch.nn.Module, inputs: Any, give: Give, from_logits: bool) -> Iterator[None]:
    """Around a training step. TRL's fused head returns the losses. Working them out `from_logits` costs time."""
    fields = dict(inputs) if isinstance(inputs, Mapping) else {}  # the step may take the labels out

    @torch.no_grad()
    def note(module: torch.nn.Module, arguments: Any, output: Any) -> None:
        if not isinstance(output, Mapping) or (targets := _targets_in(fields)) is None:
            return
        if isinstance(logits := output.get("logits"), torch.Tensor):
            if from_logits and logits.ndim == 3 and len(logits) == len(targets) and logits.shape[1] >= targets.shape[1]:
                targets = targets.to(logits.device)
                give(_cross_entropy(whole(logits.detach()), targets), targets, targets.ne(IGNORED_LABEL))
        elif "log_probs" in output and "label_mask" in output:
            losses = -output["log_probs"].detach()
            give(losses, targets[:, : losses.shape[1]].to(losses.device), output["label_mask"])

    with model.register_forward_hook(note):
        yield


def _targets_in(fields: dict[str, Any]) -> torch.Tensor | None:
    if isinstance(labels := fields.get("labels"), torch.Tensor) and labels.ndim == 2 and "shift_labels" not in fields:
        return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    return fields.get("shift_labels")


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    losses = [
        torch.nn.functional.cross_entropy(some.float(), wanted, ignore_index=IGNORED_LABEL, reduction="none")
        for row, row_targets in zip(logits[:, -targets.shape[1] :], targets, strict=True)  # prompt tuning adds tokens
        for some, wanted in zip(row.split(_TOKENS_AT_A_TIME), row_targets.split(_TOKENS_AT_A_TIME), strict=True)
    ]
    return torch.cat(losses).view(targets.shape)


def no_samples(cause: str) -> LedgerError:
    return LedgerError(
        f"log_samples=True finds no loss for each sample: {cause}. Leave it off: the batch's loss is still logged, and "
        "compute_loss can pass values of its own to self.get_train_dataloader().log."
    )
