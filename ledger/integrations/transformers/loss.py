"""A batch's own loss, from the share of its step's loss that `Trainer.training_step` returns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ledger.integrations.common.helpers import whole
from ledger.integrations.transformers.samples import IGNORED_LABEL

_DIVISIONS = {
    *(torch.div, torch.divide, torch.true_divide),
    *(torch.Tensor.div, torch.Tensor.divide, torch.Tensor.true_divide),
    *(torch.Tensor.div_, torch.Tensor.divide_, torch.Tensor.true_divide_),
    *(torch.Tensor.__truediv__, torch.Tensor.__rtruediv__, torch.Tensor.__itruediv__),
}


class OwnLoss:
    """Undoes the Trainer's scaling, so that the logged loss is the mean of the batch alone.

    The Trainer offers every model the number of labels in the whole step. Language models divide the sum of their
    losses by it, and others, such as classifiers, take their own mean. No attribute says which a model does, so the
    first step is watched for that division.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._divides: bool | None = None
        """Whether the model divides by the step's number of labels. None until that is known."""

    def step(
        self,
        model: torch.nn.Module,
        training_step: Callable[[Any], torch.Tensor],
        inputs: Any,
        step_items: torch.Tensor | int | None,
    ) -> tuple[torch.Tensor, Callable[[], torch.Tensor]]:
        """What `training_step(step_items)` returns, and what works out the batch's loss. Neither waits for the GPU."""
        trainer = self._trainer
        if self._divides is None and trainer.args.torch_compile:  # a compiled step cannot be watched
            own_scaling = trainer.compute_loss_func is not None or bool(trainer.loss_is_scaled_for_ga)
            self._divides = own_scaling or self.shifts_labels()
        items = self._items(inputs) if step_items is not None and self._divides is not False else None
        if self._divides is None and isinstance(step_items, torch.Tensor):
            divisions: list[bool] = []
            # DataParallel hands each replica a plain copy, so it is watched again where it enters the model.
            inner = model.module if isinstance(model, torch.nn.DataParallel) else model
            with inner.register_forward_pre_hook(partial(_watch_argument, divisions), with_kwargs=True):
                loss = training_step(_watched(step_items, divisions))
            self._divides = bool(divisions)
        else:
            loss = training_step(step_items)
        return loss, partial(self._unscaled, loss, items, step_items)

    def _unscaled(
        self, loss: torch.Tensor, items: torch.Tensor | None, step_items: torch.Tensor | int | None
    ) -> torch.Tensor:
        trainer = self._trainer
        own: torch.Tensor = whole(loss)
        divided = items is not None and self._divides is not False
        if items is not None and divided:
            own = own * (torch.as_tensor(step_items).flatten()[0] * max(1, trainer.args.n_gpu) / items.clamp(min=1))
        if step_items is not None and (divided or type(trainer).compute_loss is Trainer.compute_loss):
            own = own / self._boost()
        if self._is_divided_by_batches(step_items is not None, divided):
            own = own * trainer.current_gradient_accumulation_steps
        return own

    def _is_divided_by_batches(self, offered_items: bool, divided_by_items: bool) -> bool:
        trainer = self._trainer
        if trainer.loss_is_scaled_for_ga is not None:  # a subclass says whether it scales the loss itself
            return not (trainer.loss_is_scaled_for_ga and divided_by_items)
        return trainer.compute_loss_func is None and not (trainer.model_accepts_loss_kwargs and offered_items)

    def _items(self, inputs: Any) -> torch.Tensor | None:
        """How many labels the batch's loss is summed over. Ask before the step, which may take them out of `inputs`."""
        labels = inputs.get("shift_labels")
        if labels is None and isinstance(labels := inputs.get("labels"), torch.Tensor) and self.shifts_labels():
            labels = labels[..., 1:]
        return labels.ne(IGNORED_LABEL).sum() if isinstance(labels, torch.Tensor) else None

    def shifts_labels(self) -> bool:
        """Whether the model is a causal language model."""
        model: Any = self._trainer.model
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        # The Trainer's own flag misses older models, GPT-2 among them.
        return self._trainer._loss_shifts_labels or type(base).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()

    def _boost(self) -> int:
        """What `Trainer.compute_loss` multiplies by, to make up for the mean that is taken over devices."""
        trainer, args = self._trainer, self._trainer.args
        if not args.average_tokens_across_devices:
            return 1
        return args.n_gpu if args.n_gpu > 1 else int(trainer.accelerator.num_processes) // trainer.get_tp_size()


def _watch_argument(
    divisions: list[bool], module: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if type(items := kwargs.get("num_items_in_batch")) is torch.Tensor:
        kwargs = kwargs | {"num_items_in_batch": _watched(items, divisions)}
    return args, kwargs


def _watched(number: torch.Tensor, divisions: list[bool]) -> torch.Tensor:
    """The same number. It notes when it, or a copy on another device, takes part in a division."""

    class Watched(torch.Tensor):
        def __reduce_ex__(self, protocol: Any) -> Any:  # DeepSpeed sends a first batch to its tensor-parallel ranks
            return number.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
            if function not in _DIVISIONS:
                return result
            divisions.append(True)
            return result.as_subclass(torch.Tensor).clone()  # to change a view in place would hide the loss's graph

    return number.as_subclass(Watched)
