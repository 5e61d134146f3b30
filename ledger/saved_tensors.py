"""Reading what autograd has saved for a backward pass, without running the job's code.

The notes on autograd in torch's manual describe these attributes. To unpack a tensor that has hooks would run them, as
under activation checkpointing or offloading.
"""

from typing import Any

from ledger import hooks


def has_hooks(raw: Any) -> bool:
    """Older versions of torch do not say. There, all tensors count as hooked once the job has used such hooks."""
    return raw is not None and bool(getattr(raw, "unpack_hook", hooks.saving_hooks_used))


def tensors_in(node: Any, raw_name: str) -> list[Any]:
    """Those of one `_raw_saved_` attribute that have no hooks. Some may be None."""
    readable = [raw for raw in _as_tuple(getattr(node, raw_name)) if raw is not None and not has_hooks(raw)]
    if all(hasattr(raw, "unpack_hook") for raw in readable):
        return [raw.data for raw in readable]
    # The node of a function that is written in Python has its tensors under another name.
    return list(_as_tuple(getattr(node, raw_name.removeprefix("_raw").replace("_saved_tensors", "saved_tensors"), ())))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
