"""Finding the loss of each element, such as a token, in the graph of a backward pass that is about to begin.

Autograd has saved what a loss function was given. The notes on autograd in torch's manual describe those attributes.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ledger.format.unmatched import Why
from ledger.saved_tensors import has_hooks

_CLASSES = "NllLossBackward0", "NllLoss2DBackward0"
_DISTANCES: dict[str, Callable[..., torch.Tensor]] = {
    "MseLossBackward0": functional.mse_loss,
    "HuberLossBackward0": functional.huber_loss,
    "SmoothL1LossBackward0": functional.smooth_l1_loss,
}
_LOSSES = {*_CLASSES, *_DISTANCES, "BinaryCrossEntropyBackward0", "BinaryCrossEntropyWithLogitsBackward0"}
_LINEAR = {
    *(f"{name}Backward{form}" for name in ("Add", "Sub", "Sum", "Mean", "Mul", "Div", "Squeeze") for form in (0, 1)),
    *(f"{name}Backward0" for name in ("ToCopy", "View", "UnsafeView", "ReshapeAlias", "Alias", "Clone", "Stack")),
    *("UnsqueezeBackward0", "_DDPSinkBackward"),
}
"""What may stand between a loss function and the backward pass: scaling, sums, and changes of type and shape."""
_MOST_NODES, _LONGEST_CHAIN = 48, 8


class Elements(NamedTuple):
    """All have the shape of the loss function's target."""

    losses: torch.Tensor
    targets: torch.Tensor
    counted: torch.Tensor | None
    """The weight of each in its sample's mean, unless all count alike."""
    are_classes: bool
    ignored: int | None = None
    """A target that does not count. To apply that costs less once the targets are in numpy."""

    def weighted(self, weights: torch.Tensor | None = None) -> "Elements":
        """The same with all that `counted` has to say, and times those weights."""
        factors = self.counted, weights, None if self.ignored is None else self.targets != self.ignored
        present = [factor for factor in factors if factor is not None]
        return self._replace(counted=reduce(torch.mul, present) if present else None, ignored=None)


class NoLosses(Exception):
    """Its argument is a `Why`."""


def elements_in(loss: Any) -> Elements:
    """Call it without gradients. It changes nothing, and does not wait for a GPU."""
    if type(loss) in (tuple, list) and len(loss) == 1:
        loss = loss[0]
    found = list(_loss_nodes(loss.grad_fn)) if type(loss) is torch.Tensor and loss.grad_fn is not None else []
    if len(found) != 1:
        raise NoLosses(Why.SEVERAL if found else Why.UNKNOWN)
    (node, path), kind = found[0], type(found[0][0]).__name__
    given, targets = _saved(node, "self"), _saved(node, "target")
    if kind in _CLASSES:
        elements = _of_classes(node, given, targets, _smoothing(path, given))
    elif kind in _DISTANCES:
        targets, given = (given, targets) if node.next_functions[0][0] is None else (targets, given)
        width = {name: _saved(node, name) for name in ("delta", "beta") if hasattr(node, f"_saved_{name}")}
        elements = Elements(_DISTANCES[kind](given, targets, reduction="none", **width), targets, None, False)
    elif "Logits" in kind:
        weights = {name: _saved(node, name) for name in ("weight", "pos_weight")}
        losses = functional.binary_cross_entropy_with_logits(given, targets, reduction="none", **weights)
        elements = Elements(losses, targets, None, False)
    else:
        losses = functional.binary_cross_entropy(given, targets, _saved(node, "weight"), reduction="none")
        elements = Elements(losses, targets, None, False)
    return _masked(elements, path)


def _saved(node: Any, name: str) -> Any:
    if has_hooks(getattr(node, f"_raw_saved_{name}", None)):
        raise NoLosses(Why.UNKNOWN)
    saved = getattr(node, f"_saved_{name}")
    if isinstance(saved, torch.Tensor) and type(saved) is not torch.Tensor:  # such as a part of a sharded one
        raise NoLosses(Why.UNKNOWN)
    return saved


Path = tuple[tuple[Any, int], ...]
"""The nodes from the backward pass down to a loss function's, each with the number of the input that leads on."""


def _loss_nodes(root: Any) -> Iterator[tuple[Any, Path]]:
    waiting: list[tuple[Any, Path]] = [(root, ())]
    seen = {root}
    for node, path in waiting:
        if (kind := type(node).__name__) in _LOSSES:
            yield node, path
        elif kind in _LINEAR and len(waiting) < _MOST_NODES:
            inputs = node.next_functions[: 1 if kind.startswith(("Div", "Sub")) else None]
            for at, (below, _) in enumerate(inputs):
                if below is not None and below not in seen:
                    seen.add(below)
                    waiting.append((below, (*path, (node, at))))


def _factor(node: Any, at: int) -> Any:
    """What a node multiplies that input by, if it is a product."""
    return _saved(node, "self" if at else "other") if type(node).__name__.startswith("Mul") else None


def _of_classes(node: Any, log_probabilities: torch.Tensor, targets: torch.Tensor, smoothing: float) -> Elements:
    weight, ignored = _saved(node, "weight"), node._saved_ignore_index  # noqa: SLF001
    ignored -= ignored >> 63 << 64  # torch gives it without its sign
    losses = functional.nll_loss(log_probabilities, targets, weight, ignore_index=ignored, reduction="none")
    if smoothing:
        each = log_probabilities.movedim(min(1, log_probabilities.ndim - 1), -1)
        spread = (each if weight is None else each * weight).mean(-1) * (targets != ignored)
        losses = (1 - smoothing) * losses - smoothing * spread
    return Elements(losses, targets, None, True, ignored)


def _smoothing(path: Path, log_probabilities: torch.Tensor) -> float:
    """Smoothing by s scales the loss by 1 - s, and adds s / classes times a sum of the same log-probabilities."""
    for (above, side), (node, at) in pairwise(path):
        if type(above).__name__ == "AddBackward0" and not side and (other := above.next_functions[1][0]) is not None:
            kept, spread = _factor(node, at), _factor(other, 0)
            is_same = (source := _log_softmax_below(node)) is not None and source is _log_softmax_below(other)
            if is_same and all(_is_number(factor) for factor in (kept, spread)):
                classes = log_probabilities.shape[min(1, log_probabilities.ndim - 1)]
                if math.isclose(float(kept) + float(spread) * classes, 1, abs_tol=1e-6):
                    return 1 - float(kept)
    return 0.0


def _is_number(factor: Any) -> bool:
    return factor.is_cpu and not factor.ndim if isinstance(factor, torch.Tensor) else factor is not None


def _log_softmax_below(node: Any) -> Any:
    for _ in range(_LONGEST_CHAIN):
        if node is None or type(node).__name__ == "LogSoftmaxBackward0":
            return node
        node = node.next_functions[0][0] if node.next_functions else None
    return None


def _masked(elements: Elements, path: Path) -> Elements:
    """A loop may take each element's loss, and multiply those by a mask."""
    for node, at in path:
        mask = _factor(node, at)
        if isinstance(mask, torch.Tensor) and mask.numel() > 1:
            if node.next_functions[1 - at][0] is not None:  # as in a focal loss
                raise NoLosses(Why.UNKNOWN)
            shape = elements.losses.shape
            if mask.numel() == shape.numel():
                mask = mask.reshape(shape)
            elif node is not path[-1][0]:  # the last dimensions have been summed up before
                mask = mask[(..., *[None] * (len(shape) - mask.ndim))]
            elements = elements.weighted(mask.expand(shape))
    return elements
