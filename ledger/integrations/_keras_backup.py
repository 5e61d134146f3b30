"""A Keras model's variables and the loader's state in one file, which is replaced whole or not at all.

`save_weights` leaves out the generators behind dropout, and a second file could be of another step after a kill.
"""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch

from ledger.errors import LedgerError, disk
from ledger.format.atomic import atomic_file

_NAME = "backup.npz"
# Always the same, so that the next save replaces the large draft that a killed job leaves.
_DRAFT_NAME = "backup.draft"


def _variables(model: Any) -> list[Any]:
    if not model.built:
        raise LedgerError("The backup cannot be loaded into a model that is not built. Give it a keras.Input.")
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    return [*model.variables, *model.optimizer.variables]


def _generators() -> list[torch.Generator]:
    """On the torch backend, a layer that was given no seed draws from these."""
    if keras.backend.backend() != "torch":
        return []
    return [torch.default_generator, *torch.cuda.default_generators]


def _layout(variables: list[Any]) -> list[str]:
    return [f"{variable.dtype}{list(variable.shape)}" for variable in variables]


def save(directory: Path, model: Any, loader: dict[str, str], epoch: int) -> None:
    variables, path = _variables(model), directory / _NAME
    generators = [one.get_state().numpy().tobytes().hex() for one in _generators()]
    facts = {"loader": loader, "epoch": epoch, "layout": _layout(variables), "generators": generators}
    # As bytes, since the format has no bfloat16.
    arrays = [np.asarray(keras.ops.convert_to_numpy(one), one.dtype).reshape(-1).view(np.uint8) for one in variables]
    with disk("write", path):
        directory.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, draft_name=_DRAFT_NAME) as file:
            np.savez(file, *arrays, facts=np.array(json.dumps(facts)))


@dataclass
class Backup:
    path: Path
    arrays: list[np.ndarray]
    loader: dict[str, str]
    epoch: int
    layout: list[str]
    generators: list[str]

    def check(self, model: Any) -> None:
        layout = _layout(_variables(model))
        if layout != self.layout:
            pairs = zip([*self.layout, "none"], [*layout, "none"], strict=False)
            saved, present = next(pair for pair in pairs if pair[0] != pair[1])
            raise LedgerError(
                f"{self.path} is of another model or optimizer: it has {len(self.layout)} variables and this one "
                f"{len(layout)}, and the first to differ was {saved} and is {present}. Use another backup_dir."
            )

    def assign(self, model: Any) -> None:
        for variable, array in zip(_variables(model), self.arrays, strict=True):
            variable.assign(array.view(variable.dtype).reshape(tuple(variable.shape)))
        for generator, state in zip(_generators(), self.generators, strict=False):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


def load(directory: Path) -> Backup | None:
    path = directory / _NAME
    if not path.exists():
        return None
    try:
        with path.open("rb") as raw, np.load(raw) as file:
            facts = json.loads(str(file["facts"]))
            return Backup(path, [file[f"arr_{number}"] for number in range(len(facts["layout"]))], **facts)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise LedgerError(f"Cannot read the backup {path}: {error}. Delete it to train from the start.") from error
