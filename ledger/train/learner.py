"""The model, its loss and its optimizer under DDP."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ledger import LedgerError
from ledger.train.checkpoint_file import Checkpoint
from ledger.train.config import Config, build
from ledger.train.ranks import is_lost_rank


class Learner:
    """The model and its optimizer."""

    def __init__(self, config: Config, device: torch.device) -> None:
        torch.manual_seed(config.seed)
        self.model: torch.nn.Module = build("model", config.model).to(device)
        self.optimizer: torch.optim.Optimizer = build("optimizer", config.optimizer, self.model.parameters())
        self._loss = build("loss", config.loss)
        if isinstance(self._loss, torch.nn.Module):
            self._loss.to(device)
        self._config, self._device = config, device
        self._ddp = DistributedDataParallel(self.model, device_ids=[device] if device.type == "cuda" else None)
        self._settled = False
        self._batches = 0

    def restore(self, checkpoint: Checkpoint) -> None:
        # The learning rate and its kin stay those of the config, so that a resume can change them.
        groups = self.optimizer.state_dict()["param_groups"]
        try:
            self.model.load_state_dict(checkpoint["model"])
            self.optimizer.load_state_dict({**checkpoint["optimizer"], "param_groups": groups})
        except (RuntimeError, ValueError) as error:
            raise LedgerError(
                f"The checkpoint of step {checkpoint['step']} is of model={checkpoint['settings']['model']}. "
                f"Launch with that model, or use another run_dir.\n{error}"
            ) from error

    def learn(self, batch: Any, seed: int, ends_step: bool) -> torch.Tensor:
        """Add a batch's gradients, and step on their mean at the step's end. Returns each sample's loss."""
        if not isinstance(batch, list | tuple) or list(map(torch.is_tensor, batch)) != [True, True]:
            raise LedgerError(
                f"The samples of data={self._config.data} do not collate into two tensors. "
                "Have the dataset return (input, target) pairs of tensors, arrays or numbers."
            )
        inputs, targets = (part.to(self._device, non_blocking=True) for part in batch)
        if not self._settled:
            self._settle(inputs, targets)
        # Dropout then repeats in a resume and a replay, with no generator state in the checkpoint.
        torch.manual_seed(seed)
        with nullcontext() if ends_step else self._ddp.no_sync():
            losses = self._backward(inputs, targets)
        self._batches += 1
        if ends_step:
            # The batches are counted, since an epoch's last step is short, and a replay may play several ranks.
            for parameter in self.model.parameters() if self._batches > 1 else ():
                if parameter.grad is not None:
                    parameter.grad /= self._batches
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._batches = 0
        return losses

    def _backward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with self._explaining("model", inputs=inputs):
            outputs = self._ddp(inputs)
        with self._explaining("loss", outputs=outputs, targets=targets):
            losses: torch.Tensor = self._loss(outputs, targets)
        if losses.dim() > 1:
            losses = losses.flatten(1).mean(1)
        torch.autograd.backward(losses.mean())
        return losses.detach()

    @contextmanager
    def _explaining(self, part: str, **given: object) -> Iterator[None]:
        """Turn what torch raises for a wrong shape, type or label into a message about the settings."""
        try:
            yield
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError | dist.DistError) or is_lost_rank(error):
                raise
            what = " and ".join(f"{name} of {_kind(value)}" for name, value in given.items())
            raise LedgerError(
                f"The {part} failed on {what}: {str(error).strip().rstrip('.')}. Check that model={self._config.model} "
                f"fits data={self._config.data} and the loss. HYDRA_FULL_ERROR=1 shows where it failed."
            ) from error

    def _settle(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        """Make two throw-away backward passes, so that a resume gives the same bits as an unbroken run.

        DDP regroups its gradients after the first backward pass. On three or more ranks that changes the
        order of their sum, so the first step of a resume would differ from that step of an unbroken run.
        """
        before = [buffer.clone() for buffer in self.model.buffers()]
        for _ in range(2):
            self._backward(inputs.clone(), targets)
        self.optimizer.zero_grad()
        for buffer, value in zip(self.model.buffers(), before, strict=True):
            buffer.copy_(value)
        self._settled = True


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"shape {tuple(value.shape)} ({value.dtype})"
    return f"type {type(value).__name__}"
