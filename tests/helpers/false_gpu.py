"""A stand-in for one CUDA device, with the rules by which a real one refuses things.

Its tensors are on the CPU in truth. They cannot go to numpy, a draw needs a generator of the tensor's own device, its
generators give other numbers than the CPU's and take only their own states, and a forked process cannot use it.
"""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

_DEVICE = torch.device("cuda", 0)
_Real = torch.Generator
_DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm, torch.multinomial, torch.Tensor.random_}


class _OnGpu(torch.Tensor):
    device, is_cpu, is_cuda = _DEVICE, False, True

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.cpu().detach().numpy()

    def __array__(self, *_, **__):
        return self.numpy()


class _GpuGenerator(_Real):
    device = _DEVICE

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 1)

    def initial_seed(self):
        return super().initial_seed() ^ 1

    def get_state(self):
        return super().get_state().repeat(2)

    def set_state(self, state):
        return super().set_state(state[: len(state) // 2].clone())

    def clone_state(self):
        return _GpuGenerator().set_state(self.get_state())


class _AnyGenerator(type):
    def __call__(cls, device="cpu"):
        return _GpuGenerator() if torch.device(device).type == "cuda" else _Real(device)

    def __instancecheck__(cls, value):
        return isinstance(value, _Real)


class _Rules(TorchFunctionMode):
    def __init__(self):
        self.process, self.generator = os.getpid(), _GpuGenerator()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_made_there = torch.device(kwargs.get("device") or "cpu").type == "cuda"
        if is_made_there:
            if os.getpid() != self.process:
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
            kwargs["device"] = "cpu"
        if function in _DRAWS:
            is_there, generator = is_made_there or any(type(one) is _OnGpu for one in args), kwargs.get("generator")
            if generator is not None and isinstance(generator, _GpuGenerator) != is_there:
                raise RuntimeError(f"Expected another device type for generator than {generator.device.type}")
            kwargs["generator"] = generator or (self.generator if is_there else None)
        result = function(*args, **kwargs)
        return result.as_subclass(_OnGpu) if is_made_there else result


@contextmanager
def false_gpu():
    """Inside the block, `with torch.device("cuda")` works."""
    rules = _Rules()
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "Generator", _AnyGenerator("Generator", (), {})))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", return_value=_DEVICE))
        stack.enter_context(
            patch.multiple(
                torch.cuda,
                default_generators=(rules.generator,),
                is_initialized=lambda: os.getpid() == rules.process,
                current_device=lambda: 0,
                manual_seed_all=rules.generator.manual_seed,
            )
        )
        stack.enter_context(rules)
        yield
