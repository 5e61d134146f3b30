"""The trainer's settings, checked before anything runs. Their defaults are in conf/."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from hydra.errors import InstantiationException
from msgspec.structs import replace
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import ledger
from ledger import LedgerError
from ledger.buckets.urls import Url, url_in
from ledger.train.hydra_versions import instantiate
from ledger.train.run_files import read_file

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
Location = Annotated[str, msgspec.Meta(min_length=1)]
if TYPE_CHECKING:
    RunLocation = str | Url
else:
    RunLocation = Location  # it is checked as text, and then `resolve` puts a `Url` in a URL's place
Recipe = dict[str, Any]
"""A `_target_` and its arguments."""

CONFIG_FILE = "config.yaml"
_RUNS = "run_dir", "replay"


class Checkpointing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How often to save, and how many checkpoints to keep."""

    every: Positive
    keep: Positive | None


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The trainer's settings, as `docs/config.md` lists them."""

    run_dir: RunLocation | None
    data: Recipe
    model: Recipe
    optimizer: Recipe
    loss: Recipe
    seed: Count
    epochs: Positive
    batch_size: Positive
    accumulate: Positive
    workers: Count
    seeding: Literal["batch", "sample", "off"]
    checkpoint: Checkpointing
    replay: RunLocation | None
    exact: bool
    start: Count | None
    stop: Count | None
    skip: Count
    exclude: list[int | str] | Location
    resume: Literal["exact", "adapt"] = "exact"
    bisect: Count | None = None

    def to_dict(self) -> dict[str, Any]:
        """URLs are without their secrets."""
        shown = {name: str(run) for name in _RUNS if (run := getattr(self, name))}
        settings = dict(msgspec.to_builtins(replace(self, **shown)))
        del settings["bisect"]  # no launch that saves its settings has it
        return settings

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(self.to_dict())


def resolve(composed: DictConfig, overrides: Iterable[str]) -> Config:
    """The settings of this launch, from what Hydra composed and the command line that it came from."""
    try:
        is_bisecting = composed.get("bisect") is not None
        if run := composed.get("replay") or (is_bisecting and composed.get("run_dir")):
            composed = _as_recorded(composed, url_in(run) or str(run), overrides)
        values = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        config = msgspec.convert(values, Config)
    except (msgspec.ValidationError, OmegaConfBaseException) as error:
        reason = str(error).splitlines()[0].replace("`$.", "`")
        raise LedgerError(f"Bad setting: {reason}. `--help` shows the settings.") from None
    config = replace(config, **{name: url for name in _RUNS if (url := url_in(getattr(config, name)))})
    if is_bisecting:
        _check_bisect(config)
        return replace(config, replay=config.replay or config.run_dir, run_dir=None)
    _check(config)
    return config


def build(name: str, recipe: Recipe, *args: object) -> Any:
    """The object that a recipe describes."""
    if "_target_" not in recipe:
        raise LedgerError(f"{name} has no _target_. Set {name}._target_ to the class or function to call.")
    try:
        return instantiate(recipe, *args)
    except Exception as error:
        # Hydra 1.3 wraps what a target raises, and 1.4 lets it through.
        cause = (error.__cause__ or error) if isinstance(error, InstantiationException) else error
        raise LedgerError(f"Cannot make the {name} from {name}._target_={recipe['_target_']}: {cause}") from error


def _as_recorded(composed: DictConfig, run: str | Url, overrides: Iterable[str]) -> DictConfig:
    """A replay trains what the run trained, except where the command line says otherwise."""
    if (text := read_file(run, CONFIG_FILE)) is None:
        return composed
    keys = ["data", "model", "optimizer", "loss", "seed"]
    if any(attempt.dataset_length is None for attempt in ledger.open(run).attempts):
        keys += ["batch_size", "workers"]  # a stream is read again, and these shape its batches
    try:
        recorded = OmegaConf.create(text.decode())
        settings = composed.copy()
        OmegaConf.set_struct(settings, False)
        for key in keys:
            settings[key] = OmegaConf.select(recorded, key, default=composed[key])
    except Exception as error:
        raise LedgerError(f"Cannot read {run}/{CONFIG_FILE}: {error}. Restore it, or remove it.") from error
    for override in overrides:
        key = override.partition("=")[0].lstrip("+~")
        parent, _, name = key.rpartition(".")
        if override.startswith("~"):
            OmegaConf.select(settings, parent, default={}).pop(name, None)
        elif not key.startswith("hydra"):
            OmegaConf.update(settings, key, OmegaConf.select(composed, key), merge=False)
    return settings


def _check_bisect(config: Config) -> None:
    assert config.bisect is not None
    if (config.run_dir is None) == (config.replay is None):
        raise LedgerError(f"bisect={config.bisect} needs one run to read. Give either run_dir=runs/a or replay=runs/a.")
    if config.skip or config.exclude or config.stop is not None or not config.exact:
        raise LedgerError("bisect trains on the recorded batches, so it takes none of skip, exclude, stop and exact.")
    if config.start is not None and config.start > config.bisect:
        raise LedgerError(
            f"start={config.start} is after the spike at bisect={config.bisect}. Choose an earlier start."
        )


def _check(config: Config) -> None:
    if config.run_dir is None and config.replay is None:
        raise LedgerError("Say where to record, as in run_dir=runs/a, or what to replay, as in replay=runs/a.")
    if config.stop is not None and config.stop <= (config.start or 0):
        raise LedgerError(f"stop={config.stop} leaves no step: it must be above start={config.start or 0}.")
    if config.replay and (config.skip or config.exclude):
        raise LedgerError("A replay delivers what was recorded, so it takes neither skip nor exclude.")
    if config.skip and config.start is None:
        raise LedgerError(
            f"skip={config.skip} needs start=STEP, the step to skip at. "
            "Without it, every automatic restart would skip again."
        )
