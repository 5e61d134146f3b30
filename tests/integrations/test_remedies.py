"""Each refusal of an integration is provoked, and the same job then runs with the remedy that the message names."""

import os
from contextlib import contextmanager
from functools import partial

import pytest
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, DistributedSampler
from transformers import BertConfig, BertForMaskedLM, Trainer

import ledger
from ledger.integrations.accelerate import prepare
from ledger.integrations.transformers import LedgerTrainer, LedgerTrainerMixin
from tests.helpers import lightning_jobs, transformers_jobs
from tests.helpers.framework_oracle import SIZE, assert_recorded, assert_whole_epochs, before, plain, since
from tests.helpers.lightning_jobs import Module, recorded, saver, trainer_with
from tests.helpers.transformers_jobs import saving
from tests.integrations.test_streams import Numbers, accelerated, numbers_in

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras

from ledger.integrations.keras import LedgerCallback
from tests.integrations import test_keras as keras_jobs

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::keras", "ignore:__array__:DeprecationWarning")


def refused(message):
    return pytest.raises(ledger.LedgerError, match=message)


# Lightning.


class Fetching(Module):
    def training_step(self, dataloader_iter):
        next(dataloader_iter)


def test_lightning_with_one_loader(tmp_path):
    fit = partial(lightning_jobs.fit, max_epochs=1)
    with refused("must be one loader from ledger.record"):
        trainer_with().fit(Module(), plain())
    with refused("Let it take the batch"):
        fit(recorded(tmp_path), module=Fetching())
    with refused("Validate with a plain DataLoader, or with one that records to a directory of its own"):
        fit(both := recorded(tmp_path), validation=both)
    with recorded(tmp_path / "validation") as own:
        for name, validation in ("plain", plain()), ("own", own):
            module = fit(recorded(tmp_path / name), validation=validation)
            assert_recorded(tmp_path / name / "run", module.fed)
    validated = ledger.open(tmp_path / "validation/run").batches()["indices"].to_pylist()
    assert validated == [indices for _, indices in module.validated]


def test_lightning_that_has_trained_without_the_loader(tmp_path):
    module, trainer = Module(plain), trainer_with(records=False, max_steps=7)
    trainer.fit(module)
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    trainer.callbacks.append(lightning_jobs.LedgerCallback())
    trainer.fit_loop.epoch_loop.max_steps, trainer.reload_dataloaders_every_n_epochs = 14, 1
    module.make_loader = partial(recorded, tmp_path / "refused")
    with refused("Save a checkpoint, and pass it to fit as ckpt_path"):
        trainer.fit(module)
    joined = lightning_jobs.fit(recorded(tmp_path), resume=tmp_path / "plain.ckpt", max_steps=14)
    assert joined.fed[0].step == 7
    assert_recorded(tmp_path / "run", joined.fed)


class OfTwo(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch[0], batch_idx)


def test_lightning_with_two_loaders(tmp_path):
    def fit(first, second, *callbacks, resume=None):
        module = OfTwo(lambda: [recorded(tmp_path / name) if name else plain() for name in (first, second)])
        trainer = trainer_with(*callbacks, max_epochs=1)
        try:
            trainer.fit(module, ckpt_path=resume)
        finally:
            for loader in trainer.train_dataloader:
                getattr(loader, "close", int)()
        return module.fed

    with refused("Give each its own"):
        fit("same", "same")
    fed = fit("a", "b", saver(tmp_path, every_n_train_steps=3))
    with refused("Go on with the same loaders"):
        fit("a", None, resume=tmp_path / "step=3.ckpt")
    assert fit("a", "b", resume=tmp_path / "step=3.ckpt") == since(fed, 3)
    assert_recorded(tmp_path / "a/run", fed)


def test_lightning_replaying(tmp_path):
    fit = partial(lightning_jobs.fit, max_epochs=1)
    fed = fit(recorded(tmp_path), saver(tmp_path, every_n_train_steps=2), limit_train_batches=8).fed
    replay = partial(ledger.replay, plain(), tmp_path / "run")
    with refused("Replay with the limits of the recorded run"):
        fit(replay(), limit_train_batches=4)
    assert fit(replay(), limit_train_batches=8).fed == fed
    with refused("Pass start=2"):
        fit(replay(), resume=tmp_path / "step=2.ckpt")
    assert fit(replay(start=2), resume=tmp_path / "step=2.ckpt").fed == since(fed, 2)


# Accelerate.


def test_accelerate_dividing_batches(tmp_path):
    for setting in "split_batches", "dispatch_batches":
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**{setting: True}))
        with recorded(tmp_path / setting) as loader:
            with refused(f"{setting}=True .* Leave it off"):
                prepare(accelerator, loader)
            setattr(accelerator.dataloader_config, setting, False)
            assert len(list(prepare(accelerator, loader))) == 13
        assert_whole_epochs(tmp_path / setting / "run", 1)


@contextmanager
def sharing_batches():
    """Both processes are one group of DeepSpeed's tensor parallelism, which needs GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        config = {"tensor_parallel": {"autotp_size": 2}}
        patch.setattr("ledger.integrations.common.accelerate_dealing.deepspeed_config", lambda _: config)
        yield


def accelerate_on_two_ranks(rank, folder):
    def stream(name, batch_size, **config):
        with accelerated(folder / name, DataLoader(Numbers(range(8)), batch_size), config=config) as loader:
            return numbers_in(loader)

    halves = [[2 * rank, 2 * rank + 1], [2 * rank + 4, 2 * rank + 5]]
    with refused("Choose a multiple of 2"):
        stream("odd", 3, split_batches=True)
    assert stream("even", 4, split_batches=True) == halves
    with refused("Leave it off, and set the loader's batch size to that of one rank"):
        stream("split", 4, split_batches=True, dispatch_batches=False)
    assert stream("whole", 2, dispatch_batches=False) == halves
    with sharing_batches():
        with refused("Set dispatch_batches=False"):
            stream("dispatched", 4)
        assert stream("shared", 4, dispatch_batches=False) == [[0, 1, 2, 3], [4, 5, 6, 7]]
        split = DataLoader(range(8), 4, sampler=DistributedSampler(range(8)))
        with ledger.record(split, folder / "sampler") as loader, refused("no DistributedSampler"):
            prepare(Accelerator(cpu=True), loader)
        with prepare(Accelerator(cpu=True), ledger.record(DataLoader(range(8), 4), folder / "none")) as loader:
            assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    dist.barrier()


def test_accelerate_dealing_to_two_ranks(launch, tmp_path):
    launch(2, accelerate_on_two_ranks, tmp_path)


# Transformers.


def short(folder, *args, **settings):
    return transformers_jobs.train(folder, *args, **{"max_steps": 2} | settings)


class Recording(LedgerTrainer):
    def __init__(self, *args, options, **kwargs):
        super().__init__(*args, **kwargs)
        self.options = options

    def get_train_dataloader(self):
        return ledger.record(super().get_train_dataloader(), f"{self.args.output_dir}/ledger", **self.options)


EXCLUDING = {"exclude": range(8, SIZE)}


@pytest.mark.parametrize(
    ("message", "wrong", "right"),
    [
        ("must be a dict", {"ledger_options": [1]}, {"ledger_options": EXCLUDING}),
        ("It takes .* exclude", {"ledger_options": {"excluded": [1]}}, {"ledger_options": EXCLUDING}),
        ("Pass them to ledger.record", {"ledger_options": EXCLUDING, "options": {}}, {"options": EXCLUDING}),
    ],
)
def test_the_trainers_options(tmp_path, message, wrong, right):
    kind = Recording if "options" in right else LedgerTrainer
    with refused(message):
        short(tmp_path, kind, trainer=wrong)
    assert_recorded(tmp_path / "ledger", short(tmp_path, kind, trainer=right).fed)
    assert_whole_epochs(tmp_path / "ledger", 1, 8)


def test_the_trainers_bases_checkpoints_and_replays(tmp_path):
    with refused("first among its bases"):
        type("Backwards", (Trainer, LedgerTrainerMixin), {})
    whole = short(tmp_path, type("Forwards", (LedgerTrainerMixin, Trainer), {}), max_steps=3, **saving(1))
    with refused("Leave it off"):
        short(tmp_path, resume=tmp_path / "checkpoint-1", ignore_data_skip=True)
    (tmp_path / "checkpoint-2/trainer_state.json").write_text("{")
    with refused("Resume from a checkpoint that is whole"):
        short(tmp_path, resume=tmp_path / "checkpoint-2")
    assert short(tmp_path, resume=tmp_path / "checkpoint-1", max_steps=3).fed == since(whole.fed, 1)
    with recorded(tmp_path / "other") as loader, refused("Pass its directory"):
        short(tmp_path / "again", trainer={"replay": loader})
    with refused("Set it to 2"):
        short(tmp_path / "again", trainer={"replay": tmp_path}, gradient_accumulation_steps=3)
    again = short(tmp_path / "again", trainer={"replay": tmp_path}, max_steps=3)
    assert again.fed == whole.fed == before(whole.fed, 3)


class LoggingItself(LedgerTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.get_train_dataloader().log(loss=inputs["input_ids"][:, 0].float())
        return super().compute_loss(model, inputs, *args, **kwargs)


def test_the_trainers_loss_for_each_sample_of_another_kind_of_model(tmp_path):
    config = BertConfig(vocab_size=SIZE, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    hidden = BertForMaskedLM(config)
    hidden.register_forward_hook(lambda *given: given[2].__setitem__("loss", given[2].loss.abs()))
    with refused(r"fused or compiled.*Leave it off.*compute_loss can pass"):
        short(tmp_path / "refused", make=lambda: hidden, trainer={"log_samples": True})
    fed = short(tmp_path, LoggingItself, make=lambda: BertForMaskedLM(config)).fed
    assert ledger.open(tmp_path).metrics("loss")["values"].to_pylist() == [one.indices for one in fed]
    assert ledger.open(tmp_path).metrics("batch_loss").num_rows == len(fed)


# Keras.


@pytest.mark.parametrize(
    ("message", "wrong", "right"),
    [
        ("Set it to 1", {"steps_per_execution": 2}, {"steps_per_execution": 1}),
        ("Leave out steps_per_epoch", {"steps_per_epoch": 2, "backup": "backup"}, {"backup": "backup"}),
        ("or backup_dir", {"steps_per_epoch": 2, "backup": "backup"}, {"steps_per_epoch": 2}),
        ("Give a local folder", {"backup": "s3://bucket/backup"}, {"backup": "backup"}),
    ],
)
def test_the_settings_of_keras(tmp_path, monkeypatch, message, wrong, right):
    def fit(steps_per_execution=1, **settings):
        built = keras_jobs.build(steps_per_execution=steps_per_execution)
        return keras_jobs.fit(keras_jobs.recorded(tmp_path), built=built, epochs=1, **settings)[0]

    monkeypatch.chdir(tmp_path)
    with refused(message):
        fit(**wrong)
    assert_recorded(tmp_path / "run", fit(**right))


@pytest.mark.filterwarnings("ignore:.*starts again at step 0")
def test_the_backups_of_keras(tmp_path):
    def fit(*args, **settings):
        return keras_jobs.fit(keras_jobs.recorded(tmp_path), *args, **{"epochs": 1, "backup": tmp_path} | settings)[0]

    theirs = [keras.callbacks.BackupAndRestore(str(tmp_path / "theirs"), save_freq=1)]
    with pytest.raises(keras_jobs.Crash):
        fit(keras_jobs.after(3, keras_jobs.crash), more=theirs)
    with refused("Resume with backup_dir= in place of BackupAndRestore"):
        fit(more=theirs, backup=None)
    unbuilt = keras.Sequential([keras.layers.Dense(1)])
    unbuilt.compile("adam", "mse")
    with keras_jobs.recorded(tmp_path) as loader, refused("Give it a keras.Input"):
        callback = LedgerCallback(loader, backup_dir=tmp_path)
        callback.set_model(unbuilt)
        callback.set_params({})
        callback.on_train_begin()
    assert [one.step for one in fit()] == [1, 1, 2, 2]
    with refused(r"was float32\[3, 4\] and is float32\[3, 5\]\. Use another backup_dir"):
        fit(built=keras_jobs.build(width=5))
    assert_recorded(tmp_path / "run", fit(built=keras_jobs.build(width=5), backup=tmp_path / "another"))
    (tmp_path / "backup.npz").write_bytes((tmp_path / "backup.npz").read_bytes()[:-40])
    with refused("Delete it to train from the start"):
        fit()
    (tmp_path / "backup.npz").unlink()
    assert_recorded(tmp_path / "run", fit())


def test_keras_on_another_loader(tmp_path):
    with refused("must be one loader"):
        LedgerCallback(plain())
    with keras_jobs.recorded(tmp_path) as loader:
        with refused("Train on that loader itself"):
            keras_jobs.build()[0].fit(keras_jobs.plain(), callbacks=[LedgerCallback(loader)], verbose=0)
        assert_recorded(tmp_path / "run", keras_jobs.fit(loader, epochs=1)[0])
