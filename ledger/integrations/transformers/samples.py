"""`log_samples=True`: a causal language model's loss on each sample of a batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ledger.errors import LedgerError
from ledger.integrations.common.helpers import whole

IGNORED_LABEL = -100
# Logits are the largest tensor of a step, so only so many are copied to float32 at a time.
_TOKENS_AT_A_TIME = 1024


class Samples(NamedTuple):
    """Those of one batch."""

    size: int
    lengths: list[list[int]] | None
    """If they are packs: the tokens of each row in each."""


class Losses(NamedTuple):
    losses: torch.Tensor
    """The mean for each sample, or for each row of the packs."""
    tokens: torch.Tensor
    """The labelled ones of each sample."""


@contextmanager
def sample_losses(model: torch.nn.Module, inputs: Any, samples: Samples, is_causal: bool) -> Iterator[list[Losses]]:
    """Around a training step. Afterwards the list has one entry."""
    if not is_causal:
        raise _refusal("this model is of another kind")
    fields = dict(inputs) if isinstance(inputs, Mapping) else {}  # the step may take the labels out
    found: list[Losses] = []

    def note(module: torch.nn.Module, arguments: Any, output: Any) -> None:
        if found or not isinstance(output, Mapping):
            return
        if isinstance(logits := output.get("logits"), torch.Tensor):
            found.append(_by_sample(whole(logits.detach()), fields, samples))
        elif "log_probs" in output and "label_mask" in output:  # TRL's fused head
            found.append(_from_log_probs(output["log_probs"].detach(), output["label_mask"], fields, samples))

    with model.register_forward_hook(note):
        yield found
    if not found:
        raise _refusal("this one returns no logits, as under a fused or chunked loss such as Liger's")


def _refusal(cause: str) -> LedgerError:
    return LedgerError(
        f"log_samples=True needs a causal language model's logits and labels, and {cause}. Leave it off: the batch's "
        "loss is still logged, and compute_loss can pass values of its own to self.get_train_dataloader().log."
    )


def _by_sample(logits: torch.Tensor, fields: dict[str, Any], samples: Samples) -> Losses:
    """Each sample's mean cross-entropy, or 0 if it has no label to predict. It never waits for the GPU."""
    targets = fields.get("shift_labels")
    if targets is None and isinstance(labels := fields.get("labels"), torch.Tensor) and labels.ndim == 2:
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    if targets is None or not _has_logits_for(targets, logits):
        raise _refusal("this batch has no label for each token of the logits")
    # Prompt tuning puts tokens of its own in front.
    logits, targets = logits[:, -targets.shape[1] :], targets.to(logits.device)
    losses = [
        torch.nn.functional.cross_entropy(some.float(), wanted, ignore_index=IGNORED_LABEL, reduction="none")
        for row, row_targets in zip(logits, targets, strict=True)
        for some, wanted in zip(row.split(_TOKENS_AT_A_TIME), row_targets.split(_TOKENS_AT_A_TIME), strict=True)
    ]
    return _means(torch.cat(losses), targets.ne(IGNORED_LABEL), fields, samples)


def _has_logits_for(targets: torch.Tensor, logits: torch.Tensor) -> bool:
    return logits.ndim == 3 and len(logits) == len(targets) and logits.shape[1] >= targets.shape[1]


def _from_log_probs(log_probs: torch.Tensor, mask: torch.Tensor, fields: dict[str, Any], samples: Samples) -> Losses:
    if "shift_labels" not in fields:  # the last token has no column
        log_probs, mask = (torch.nn.functional.pad(tensor, (0, 1)) for tensor in (log_probs, mask))
    return _means(-log_probs.float().flatten(), mask, fields, samples)


def _means(losses: torch.Tensor, mask: torch.Tensor, fields: dict[str, Any], samples: Samples) -> Losses:
    def sums(values: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
        return torch.zeros(count, device=losses.device).index_add(0, owners, values)

    labelled = mask.flatten().float()
    if samples.lengths is None:
        owners, count = _owners(mask, fields, samples.size), samples.size
        tokens = per_sample = sums(labelled, owners, count)
    else:
        packs = torch.from_numpy(np.repeat(np.arange(samples.size), list(map(len, samples.lengths))))
        owners, count = _rows_of_tokens(mask.shape, samples.lengths).to(losses.device, non_blocking=True), len(packs)
        tokens = sums(labelled, owners, count)
        per_sample = sums(tokens, packs.to(losses.device, non_blocking=True), samples.size)
    means = sums(losses, owners, count) / tokens.clamp(min=1)
    if samples.lengths is not None:  # a 0 for the piece of a row that has no label would hide a high loss on its rest
        means = means.where(tokens > 0, losses.sum() / tokens.sum().clamp(min=1))
    return Losses(means, per_sample)


def _rows_of_tokens(shape: torch.Size, lengths: list[list[int]]) -> torch.Tensor:
    """In a batch of packs: the row of the token that each place predicts. Padding has no loss, and goes to any."""
    lines = [[length for pack in lengths for length in pack]] if shape[0] == 1 else lengths
    if len(lines) != shape[0] or max(map(sum, lines)) > shape[1]:
        raise _refusal(
            f"this batch of {tuple(shape)} tokens does not have its {len(lengths)} packs as they were loaded"
        )
    owners, first = np.zeros(shape, np.int64), 0
    for own, line in zip(owners, lines, strict=True):
        own[: sum(line) - 1] = np.repeat(np.arange(first, first := first + len(line)), line)[1:]
    return torch.from_numpy(owners).flatten()


def _owners(targets: torch.Tensor, fields: dict[str, Any], count: int) -> torch.Tensor:
    """The sample of each token."""
    if len(targets) == count:
        return torch.arange(count, device=targets.device)[:, None].expand_as(targets).flatten()
    positions = fields.get("position_ids")
    if len(targets) != 1 or not isinstance(positions, torch.Tensor) or positions.shape != targets.shape:
        raise _refusal(f"this batch has {len(targets)} row(s) for its {count} samples")
    # Without padding, the samples stand in one row, and the positions start again at each.
    starts = positions.flatten().eq(0)
    if int(starts.sum()) != count:  # no wait for the GPU: `fields` is the batch as it was loaded
        raise _refusal(f"this batch's one row has {int(starts.sum())} sequences for its {count} samples")
    return (starts.to(targets.device).cumsum(0) - 1).clamp(0, count - 1)
