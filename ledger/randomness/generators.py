"""Seeding the global generators of torch, `random` and numpy for a while, and restoring them afterwards.

While a GPU is torch's default device, `torch.rand` draws from that GPU's generator, so it counts among them.
"""

import base64
import ctypes
import random
import zlib
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import torch

from ledger.randomness.devices import gpu_generator

RngStates = tuple[torch.Tensor, Any, Any, Any, bytes]

NAMES = "torch", "random", "numpy", "gpu"
GLOBALS = torch.default_generator, random.seed.__self__, np.random.mtrand._rand  # type: ignore[attr-defined]

_MT_BYTES = 625 * 4
_get_bit_generator: Any = np.random.get_bit_generator  # type: ignore[attr-defined]
_set_bit_generator: Any = np.random.set_bit_generator  # type: ignore[attr-defined]


def seed_all(seed: int) -> None:
    # Not torch.manual_seed, which is a hundred times slower and reseeds every GPU too.
    torch.default_generator.manual_seed(seed)
    seed_one("gpu", seed)
    random.seed(seed)
    if type(_get_bit_generator()) is not np.random.MT19937:
        _set_bit_generator(np.random.MT19937(0))
    # torch seeds the same algorithm from the low 32 bits. Other bits keep the two streams apart.
    np.random.seed(seed >> 31 & 0xFFFFFFFF)


def seed_some(names: Collection[str], seed: int) -> None:
    """As `seed_all` seeds them."""
    for name in names:
        seed_one(name, seed >> 31 if name == "numpy" else seed)


def twister_memory(bit_generator: Any) -> memoryview | None:
    """The bytes of a Mersenne Twister's state, where they are laid out as numpy's public state says."""
    if type(bit_generator) is not np.random.MT19937:
        return None
    view = memoryview((ctypes.c_char * _MT_BYTES).from_address(bit_generator.ctypes.state_address)).cast("B")
    state = bit_generator.state["state"]
    return view if bytes(view) == np.append(state["key"], np.uint32(state["pos"])).tobytes() else None


_memory = lru_cache(maxsize=1)(twister_memory)


def save_rng() -> RngStates:
    """The generators' states. Seed or restore them before anything draws from them."""
    bit_generator = _get_bit_generator()
    numpy_state: Any
    if (memory := _memory(bit_generator)) is None:
        numpy_state = np.random.get_state(legacy=False)
    else:
        # get_state and set_state take 180 µs, more than loading a small batch; a copy of the bytes takes 1.
        # The bytes lack the normal deviate that numpy keeps after an odd number of draws (which swapping
        # the bit generator would lose too). A draw that leaves them unchanged is that deviate.
        numpy_state = memory.tobytes()
        deviate = np.random.standard_normal()
        if memory.tobytes() == numpy_state:
            words = np.frombuffer(numpy_state, np.uint32).tolist()
            numpy_state = ("MT19937", words[:-1], words[-1], 1, deviate)
    return torch.default_generator.get_state(), random.getstate(), bit_generator, numpy_state, bare_state("gpu")


def restore_rng(saved: RngStates) -> None:
    torch_state, python_state, bit_generator, numpy_state, gpu_state = saved
    _set_gpu_state(gpu_state)
    torch.default_generator.set_state(torch_state)
    random.setstate(python_state)
    _set_bit_generator(bit_generator)  # also forgets a deviate kept from the draws since
    if type(numpy_state) is bytes and (memory := _memory(bit_generator)) is not None:
        memory[:] = numpy_state
    else:
        np.random.set_state(numpy_state)


def kept() -> ExitStack:
    """The global generators come out of the block as they went in."""
    undo, saved = ExitStack(), save_rng()
    restore_rng(saved)
    undo.callback(restore_rng, saved)
    return undo


def _set_gpu_state(state: bytes) -> None:
    if state and (generator := gpu_generator()) is not None:
        generator.set_state(as_tensor(state))


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def seed_one(name: str, seed: int) -> None:
    if name == "torch":
        torch.default_generator.manual_seed(seed)
    elif name == "gpu":
        if (generator := gpu_generator()) is not None:
            generator.manual_seed(seed)
    elif name == "random":
        random.seed(seed)
    else:
        np.random.seed(seed & 0xFFFFFFFF)


def has_moved(name: str, before: RngStates, after: RngStates) -> bool:
    """Whether that generator was drawn from or seeded between the two. It is quicker than `mark`."""
    if name == "torch":
        return not torch.equal(before[0], after[0])
    if name == "gpu":
        return before[4] != after[4]
    if name == "random":
        return bool(before[1] != after[1])
    return repr(before[3]) != repr(after[3]) if type(after[3]) is dict else bool(before[3] != after[3])


def mixed(base: RngStates, other: RngStates, names: Collection[str]) -> RngStates:
    """The states of `base`, but for those generators."""
    torchs, pythons, numpys, gpus = (other if name in names else base for name in NAMES)
    return torchs[0], pythons[1], numpys[2], numpys[3], gpus[4]


def mark(name: str) -> Any:
    """A value that changes when that generator is drawn from or seeded."""
    has_deviate = name == "numpy" and np.random.get_state(legacy=False)["has_gauss"]
    return bare_state(name), has_deviate


def bare_state(name: str) -> Any:
    """That generator's state, but for the normal deviate that numpy keeps after an odd number of draws."""
    if name == "torch":
        return torch.default_generator.get_state().numpy().tobytes()
    if name == "gpu":
        return b"" if (generator := gpu_generator()) is None else generator.get_state().numpy().tobytes()
    if name == "random":
        return random.getstate()
    memory = _memory(_get_bit_generator())
    return repr(np.random.get_state(legacy=False)) if memory is None else memory.tobytes()


def states(own: Mapping[str, torch.Generator], names: Collection[str] = NAMES) -> dict[str, Any]:
    """The states of those global generators and of the given ones, by name. Numpy's is there if of the usual kind."""
    found: dict[str, Any] = {name: bare_state(name) for name in ("torch", "random") if name in names}
    if "gpu" in names and (state := bare_state("gpu")):
        found["gpu"] = state
    if "numpy" in names and type(_get_bit_generator()) is np.random.MT19937:
        found["numpy"] = [part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()]
    return found | {name: generator.get_state().numpy().tobytes() for name, generator in own.items()}


def as_text(state: Any) -> str:
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(state))).decode()


def as_texts(names: Collection[str] = NAMES) -> dict[str, str]:
    return {name: as_text(state) for name, state in states({}, names).items()}


def load_texts(texts: Mapping[str, str], own: Mapping[str, torch.Generator] | None = None) -> None:
    for name, text in texts.items():
        state = msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text)))
        if name == "torch":
            torch.set_rng_state(as_tensor(state))
        elif name == "gpu":
            _set_gpu_state(state)
        elif name == "random":
            random.setstate((state[0], tuple(state[1]), state[2]))
        elif name == "numpy":
            np.random.set_state(tuple(state))
        elif own and name in own:
            own[name].set_state(as_tensor(state))
