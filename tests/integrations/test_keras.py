"""Runs on the torch backend, and with `make test-tensorflow` on TensorFlow."""

import os
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from tests.helpers import framework_oracle as oracle
from tests.helpers.framework_oracle import Crash, Fed, assert_recorded, assert_whole_epochs, since
from tests.helpers.loops import new_step_count_expected
from tests.helpers.ranks import run_ranks

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras

from ledger.integrations.keras import LedgerCallback

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed", "ignore:__array__:DeprecationWarning")

SIZE, STEPS = 23, 3  # six batches, the last one short, in twos


class Indexed(oracle.Noisy):
    """The index is the target's second column, where the loss function finds it."""

    def __getitem__(self, index):
        features, target, _ = super().__getitem__(index)
        return features, np.array([target.item(), index], "float32")


def plain(batch_size=4, **settings):
    return DataLoader(Indexed(SIZE), batch_size, shuffle=True, **settings)


def recorded(folder, accumulate=None, **settings):
    return ledger.record(plain(**settings), folder / "run", accumulate=accumulate, seed=5, shard=True)


class Witness(keras.callbacks.Callback):
    """Notes what each batch's loss was computed from, by way of variables, which work in a compiled graph too."""

    def __init__(self, after_batch):
        super().__init__()
        self.fed, self.shown, self.after_batch = [], [], after_batch
        self.indices = keras.Variable(np.zeros(8, "float32"), trainable=False)
        self.value = keras.Variable(np.zeros((), "float32"), trainable=False)

    def loss(self, targets, outputs):
        losses = keras.ops.square(outputs[:, 0] - targets[:, 0])
        if not keras.backend.is_keras_tensor(losses) and not getattr(losses, "is_meta", False):
            self.indices.assign(keras.ops.concatenate([targets[:, 1], -keras.ops.ones(8)])[:8])
            self.value.assign(keras.ops.stop_gradient(keras.ops.mean(losses)))
        return losses

    def on_train_batch_begin(self, batch, logs=None):
        self.step = int(self.model.optimizer.iterations.numpy())

    def on_train_batch_end(self, batch, logs=None):
        self.fed.append(Fed(self.step, [int(at) for at in self.indices.numpy() if at >= 0], float(self.value.numpy())))
        self.shown.append(logs["loss"])
        self.after_batch(self)


def build(after_batch=lambda witness: None, accumulate=2, width=4, **compiling):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(width), layers.Dropout(0.3), layers.Dense(1)])
    witness = Witness(after_batch)
    optimizer = keras.optimizers.Adam(0.05, gradient_accumulation_steps=accumulate if accumulate > 1 else None)
    model.compile(optimizer, witness.loss, jit_compile=False, **compiling)
    return model, witness


def fit(loader, after_batch=lambda witness: None, *, backup=None, built=None, more=(), **fitting):
    model, witness = built or build(after_batch)
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    with loader:
        callbacks = [witness, halving, *more, LedgerCallback(loader, backup_dir=backup, save_freq=1)]
        model.fit(loader, callbacks=callbacks, verbose=0, **{"epochs": 3} | fitting)
    return witness.fed, [weights.tolist() for weights in model.get_weights()]


def after(batches, action):
    return lambda witness: len(witness.fed) == batches and action(witness)


def crash(witness):
    raise Crash


def stop(witness):
    witness.model.stop_training = True


def kill(witness):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An uninterrupted run: its folder, what it was fed, and its weights."""
    folder = tmp_path_factory.mktemp("whole")
    # With a generator of its own, validation takes nothing from the one behind dropout.
    validation = DataLoader([Indexed()[0]], generator=torch.Generator())
    return folder, *fit(recorded(folder, num_workers=2), validation_data=validation)


def test_the_record_is_what_the_model_was_fed(whole):
    assert_recorded(whole[0] / "run", whole[1])
    assert_whole_epochs(whole[0] / "run", 3, SIZE)


@pytest.mark.parametrize(
    ("batches", "action", "step"),
    [(8, crash, 4), (9, crash, 4), (6, crash, 2), (7, crash, STEPS), (10, stop, 5), (6, stop, STEPS)],
)
def test_a_backup_resumes_exactly(tmp_path, whole, batches, action, step):
    _, fed, weights = whole
    try:
        fit(recorded(tmp_path), after(batches, action), backup=tmp_path)
    except Crash:
        assert ledger.open(tmp_path / "run").batches().num_rows == batches
    assert ledger.open(tmp_path / "run", checkpoint=tmp_path / "backup.npz").steps == range(step)
    assert fit(recorded(tmp_path), backup=tmp_path) == (since(fed, step), weights)
    assert_recorded(tmp_path / "run", fed)


@pytest.mark.parametrize(("batches", "action", "done"), [(7, crash, 6), (7, stop, 7)])
def test_a_step_that_spans_two_epochs_is_one_step_and_resumes_exactly(tmp_path, batches, action, done):
    fed, weights = fit(recorded(tmp_path / "whole", batch_size=5))
    assert ledger.open(tmp_path / "whole/run").batches(step=2)["epoch"].to_pylist() == [0, 1]
    assert fit(ledger.replay(plain(5), tmp_path / "whole/run")) == (fed, weights)
    with suppress(Crash):
        fit(recorded(tmp_path, batch_size=5), after(batches, action), backup=tmp_path)
    if action is stop:
        with new_step_count_expected(), pytest.raises(ledger.LedgerError, match="a part of step 3"):
            fit(recorded(tmp_path, batch_size=2), backup=tmp_path)
    assert fit(recorded(tmp_path, batch_size=5), backup=tmp_path) == (fed[done:], weights)
    assert_recorded(tmp_path / "run", fed)


def test_a_backup_from_an_epochs_end_has_the_gradients_of_the_step_under_way(tmp_path):
    fed, weights = fit(recorded(tmp_path / "whole", batch_size=5))
    fit(recorded(tmp_path, batch_size=5), backup=tmp_path, epochs=1)
    assert fit(recorded(tmp_path, batch_size=5), backup=tmp_path) == (fed[5:], weights)
    assert_recorded(tmp_path / "run", fed)


def test_a_second_fit_with_the_same_callback_resumes(tmp_path):
    def stages(folder, after_batch=lambda witness: None):
        model, witness = build(after_batch)
        with recorded(folder) as loader:
            callbacks = [witness, LedgerCallback(loader, backup_dir=folder, save_freq=1)]
            for epochs in 1, 2:
                model.fit(loader, epochs=epochs, callbacks=callbacks, verbose=0)
        return witness.fed, [weights.tolist() for weights in model.get_weights()]

    fed, weights = stages(tmp_path / "whole")
    with pytest.raises(Crash):
        stages(tmp_path, after(9, crash))
    assert stages(tmp_path) == (fed[8:], weights)
    assert_recorded(tmp_path / "run", fed)


def test_the_same_model_resumes_after_a_callback_failed_before_a_batch(tmp_path, whole):
    model, witness = built = build()
    failing = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: after(8, crash)(witness))
    with recorded(tmp_path) as loader:
        callbacks = [witness, LedgerCallback(loader, backup_dir=tmp_path, save_freq=2), failing]
        with pytest.raises(Crash):
            model.fit(loader, epochs=3, callbacks=callbacks, verbose=0)
    fed, _ = fit(recorded(tmp_path), backup=tmp_path, built=built)
    assert [one[:2] for one in fed] == [one[:2] for one in whole[1]]
    assert_recorded(tmp_path / "run", fed)


def with_data_of_its_own(rank, folder):
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))

    def own(name):
        return ledger.record(plain(), folder / name / f"rank {rank}", accumulate=2, seed=rank, local=True)

    fed, weights = fit(own("whole"))
    with pytest.raises(Crash):
        fit(own("resumed"), after(9, crash), backup=folder)
    assert fit(own("resumed"), backup=folder) == (since(fed, 4), weights)
    assert_recorded(folder / "resumed" / f"rank {rank}", fed)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="only the torch backend has ranks")
def test_ranks_with_data_of_their_own_each_resume_from_their_own_state(tmp_path):
    run_ranks(2, with_data_of_its_own, tmp_path, deadline=240)


def killed(rank, init, folder):
    fit(recorded(folder), after(11, kill), backup=folder)


def test_a_killed_job_resumes_and_a_finished_one_keeps_its_weights(tmp_path, whole):
    _, fed, weights = whole
    assert run_ranks(1, killed, tmp_path, join=False, may_die=True, deadline=240) == [None]
    assert fit(recorded(tmp_path, num_workers=1), backup=tmp_path) == (since(fed, 5), weights)
    assert_recorded(tmp_path / "run", fed)
    assert fit(recorded(tmp_path), backup=tmp_path) == ([], weights)


def test_a_replay_gives_the_same_weights_and_ends_the_fit(tmp_path, whole):
    folder, fed, weights = whole
    assert fit(ledger.replay(plain(), folder / "run", into=tmp_path), epochs=10) == (fed, weights)
    assert_recorded(tmp_path, fed)
    part, _ = fit(ledger.replay(plain(), folder / "run", start=2, stop=4), epochs=10)
    assert [one.indices for one in part] == [one.indices for one in fed[4:8]]


def test_a_second_fit_and_steps_per_epoch_go_on_through_the_data(tmp_path, whole):
    model, witness = build()
    with recorded(tmp_path) as loader:
        callbacks = [witness, LedgerCallback(loader)]
        model.fit(loader, callbacks=callbacks, verbose=0)
        model.evaluate(loader, verbose=0)
        model.fit(loader, epochs=6, steps_per_epoch=2, callbacks=callbacks, verbose=0)
    assert [one[:2] for one in witness.fed] == [one[:2] for one in whole[1]]
    assert_recorded(tmp_path / "run", witness.fed)


def test_the_loss_survives_a_spike_and_keras_still_shows_its_running_mean(tmp_path):
    data = Indexed(SIZE)
    data.features[0] = 1e6
    model, witness = build(accumulate=1)
    with ledger.record(DataLoader(data, 4), tmp_path) as loader:
        history = model.fit(loader, callbacks=[witness, LedgerCallback(loader)], verbose=0)
    assert_recorded(tmp_path, witness.fed)
    sizes, losses = np.array([(len(one.indices), one.loss) for one in witness.fed]).T
    assert losses[0] > 1e9 * losses[1:].min()
    assert witness.shown == pytest.approx((sizes * losses).cumsum() / sizes.cumsum(), rel=1e-5)
    assert history.history["loss"] == witness.shown[-1:]


def test_a_backup_resumes_on_a_dataset_that_has_grown(tmp_path):
    def go(size, after_batch=lambda witness: None):
        data = torch.utils.data.Subset(Indexed(30), range(size))
        loader = ledger.record(DataLoader(data, 4, shuffle=True), tmp_path / "run", seed=0, resume="adapt")
        return fit(loader, backup=tmp_path, built=build(after_batch, accumulate=1), epochs=2)[0]

    first = go(20, after(3, stop))
    with pytest.warns(ledger.LedgerWarning, match="had 20 samples, and now has 30"):
        second = go(30)
    assert_recorded(tmp_path / "run", first + second)
    assert_whole_epochs(tmp_path / "run", 2, 30)


def test_a_callback_outside_a_list(tmp_path, whole):
    model, _ = build()
    with recorded(tmp_path) as loader:
        model.fit(loader, epochs=3, callbacks=LedgerCallback(loader), verbose=0)
    assert ledger.open(tmp_path / "run").diff(whole[0] / "run") is None


def test_a_later_first_epoch_needs_a_state(tmp_path):
    with pytest.raises(ledger.LedgerError, match="from epoch 1"):
        fit(recorded(tmp_path), initial_epoch=1)


def test_a_samplers_epochs_are_those_of_plain_keras_also_when_the_job_starts_again(tmp_path):
    def loader():
        return DataLoader(Indexed(SIZE), 4, sampler=DistributedSampler(range(SIZE), 1, 0))

    model, witness = build()
    model.fit(loader(), epochs=3, callbacks=[witness], verbose=0)
    fit(ledger.record(loader(), tmp_path, accumulate=2))
    with pytest.warns(ledger.LedgerWarning, match="starts again at step 0"):
        fed, _ = fit(ledger.record(loader(), tmp_path, accumulate=2))
    assert [one[:2] for one in fed] == [one[:2] for one in witness.fed]
    assert sorted(set(ledger.open(tmp_path).batches()["epoch"].to_pylist())) == [0, 1, 2]


needs_torch = pytest.mark.skipif(keras.backend.backend() != "torch", reason="Keras has DDP on the torch backend")


def on_a_rank(rank, folder, stop_after=None):
    """Only rank 0 sees the backup, as on nodes without a shared disk. Each rank has its own dropout."""
    model, witness = build(after(stop_after, stop))
    torch.manual_seed(rank)
    loader = recorded(folder, batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)))
    return *fit(loader, backup=folder / f"node-{rank}", built=(model, witness)), witness.shown


@needs_torch
def test_two_ranks_resume_with_their_own_dropout_and_show_the_mean_of_both(tmp_path, launch):
    whole = launch(2, on_a_rank, tmp_path / "whole")
    launch(2, on_a_rank, tmp_path, 8)
    resumed = launch(2, on_a_rank, tmp_path)
    for rank, (fed, weights, shown) in enumerate(whole):
        assert resumed[rank][:2] == (since(fed, 4), weights)
        assert_recorded(tmp_path / "run", fed, rank)
        means = np.mean([[one.loss for one in other[:6]] for other, _, _ in whole], axis=0)
        assert shown[:6] == pytest.approx(means.cumsum() / np.arange(1, 7), rel=1e-5)
    assert not (tmp_path / "node-1").exists()


@needs_torch
@pytest.mark.parametrize(("first", "then"), [(2, 1), (1, 2)])
def test_a_backup_resumes_on_another_number_of_ranks(tmp_path, launch, first, then):
    launch(first, on_a_rank, tmp_path, 8)
    resumed = launch(then, on_a_rank, tmp_path)
    assert [fed[0].step for fed, _, _ in resumed] == [4] * then
    assert resumed[0][1] == resumed[-1][1]
    assert_whole_epochs(tmp_path / "run", 3, SIZE)


def refused_on_a_rank(rank, folder):
    with pytest.raises(ledger.LedgerError, match="Cannot read the backup"):
        on_a_rank(rank, folder)
    distribution = keras.distribution
    mesh = distribution.DeviceMesh((2, 1), ["batch", "model"], distribution.list_devices())
    split = distribution.ModelParallel(layout_map=distribution.LayoutMap(mesh), auto_shard_dataset=False)
    with split.scope(), recorded(folder / "split", accumulate=1) as loader:
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        with pytest.raises(ledger.LedgerError, match="ModelParallel"):
            model.fit(loader, callbacks=[LedgerCallback(loader, backup_dir=folder)], verbose=0)
        model.fit(loader, callbacks=[LedgerCallback(loader)], verbose=0)


@needs_torch
def test_every_rank_refuses_a_damaged_backup_and_a_split_model(tmp_path, launch):
    (tmp_path / "node-0").mkdir()
    (tmp_path / "node-0" / "backup.npz").write_bytes(b"PK")
    launch(2, refused_on_a_rank, tmp_path)
    assert_whole_epochs(tmp_path / "split" / "run", 1, SIZE)


def with_data_parallel(rank, folder):
    keras.distribution.initialize()
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    keras.utils.set_random_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(96, 8), torch.randn(96, 1))
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with ledger.record(DataLoader(data, batch_size=16, sampler=DistributedSampler(data)), folder / "run") as loader:
        model.fit(loader, epochs=2, shuffle=False, callbacks=[LedgerCallback(loader, backup_dir=folder / "backup")])


@needs_torch
def test_the_docs_advice_for_two_ranks(tmp_path, launch):
    launch(2, with_data_parallel, tmp_path)
    assert ledger.open(tmp_path / "run").batches()["rank"].to_pylist() == [0, 1] * 6


def test_the_docs_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # the second launch finds nothing left to train
        oracle.run_page("frameworks.md", "Keras")
    assert_whole_epochs("runs/keras", 2, 96)
    assert set(ledger.open("runs/keras").batches()["attempt"].to_pylist()) == {0}


def test_a_url_is_refused_as_backup_dir(tmp_path):
    with pytest.raises(ledger.LedgerError, match="backup_dir is s3://bucket/backup, but"):
        fit(recorded(tmp_path), backup="s3://key:secret@bucket/backup")
