"""Each kind of job, plain and watched: the weights are equal, and the record has what the model was fed."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ledger
from tests.helpers.framework_oracle import assert_whole_epochs
from tests.helpers.trained_loops import ahead, on_thread
from tests.helpers.watched_jobs import (
    Augmented,
    AugmentedStream,
    KeepingItsIterator,
    Net,
    assert_recorded,
    loader_of,
    parts,
    seed_all,
    set_epoch,
    trained,
)

os.environ.setdefault("KERAS_BACKEND", "torch")
import accelerate
import keras
import lightning
import transformers
from transformers import Trainer


class Doubling(DataLoader):
    def __iter__(self):
        for x, y, index in super().__iter__():
            yield 2 * x, y, index


def longest_first(samples):
    return torch.utils.data.default_collate(sorted(samples, key=lambda sample: -sample[2])[:-1] or samples)


LOOPS = {
    "plain": {},
    "forked workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
    "a prefetcher": {"reader": lambda loader: ahead(loader, 2)},
    "a prefetcher on a thread": {"reader": lambda loader: on_thread(loader, 2), "num_workers": 1, "own_seeds": True},
    "accumulation": {"accumulate": 3},
    "StatefulDataLoader": {"kind": StatefulDataLoader},
    "StatefulDataLoader with workers": {"kind": StatefulDataLoader, "num_workers": 2},
    "torch.compile": {"compiles": True},
    "a scaler": {"scales": True},
    "a stream": {"stream": True},
    "a stream with workers": {"stream": True, "num_workers": 2},
    "a subclass": {"kind": Doubling},
    "a subclass that keeps its iterator": {"kind": KeepingItsIterator, "num_workers": 1},
    "a collate_fn that sorts and drops": {"collate_fn": longest_first},
}


def own_loop(rank, name):
    seed_all(rank)
    settings = dict(LOOPS[name])
    reader, accumulate = settings.pop("reader", iter), settings.pop("accumulate", 1)
    compiles, scales, is_stream = (settings.pop(name, False) for name in ("compiles", "scales", "stream"))
    if settings.pop("own_seeds", False):  # the thread must not race with dropout for the global generator
        settings["generator"] = torch.Generator().manual_seed(rank)
    loader = loader_of(AugmentedStream() if is_stream else None, **settings)
    validation, net = DataLoader(Augmented(7), 4), Net()
    optimizer, scaler = net.optimizer(), torch.amp.GradScaler("cpu", 4.0, enabled=scales)
    if compiles:
        net.layers.compile(backend="aot_eager")
    model, count = DistributedDataParallel(net) if dist.is_initialized() else net, 0
    for epoch in range(3):
        set_epoch(loader, epoch)
        for batch in reader(loader):
            scaler.scale(model(*parts(batch))).backward()
            if not (count := count + 1) % accumulate:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        with torch.no_grad():
            for batch in validation:
                net(*batch)
    return net.outcome()


def with_accelerate(rank, dispatches):
    seed_all(0)
    settings = accelerate.DataLoaderConfiguration(dispatch_batches=dispatches)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=settings)
    net = Net()
    model, optimizer, loader = accelerator.prepare(net, net.optimizer(), DataLoader(Augmented(), 3, shuffle=True))
    for _ in range(3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                optimizer.step()
                optimizer.zero_grad()
    return net.outcome()


class Named(Augmented):
    def __getitem__(self, index):
        return dict(zip(("x", "y", "id"), super().__getitem__(index), strict=True))


class NetForTrainer(Net):
    def forward(self, x, y, id):
        return {"loss": super().forward(x, y, id)}


def with_trainer(rank, folder, resumes=None, **settings):
    seed_all(0)
    net = NetForTrainer()
    settings = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_strategy": "no"} | settings
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=3, use_cpu=True, eval_strategy="epoch", disable_tqdm=True, **settings
    )
    Trainer(net, arguments, train_dataset=Named(), eval_dataset=Named(7), optimizers=(net.optimizer(), None)).train(
        resumes
    )
    return net.outcome()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(*batch)

    def validation_step(self, batch):
        self.net(*batch)

    def configure_optimizers(self):
        return self.net.optimizer()


def with_lightning(rank, folder, resumes=None, **settings):
    seed_all(0)
    module, size = Module(), dist.get_world_size() if dist.is_initialized() else 1
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_checkpointing": False} | settings
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=size, strategy="ddp" if size > 1 else "auto", **quiet, **settings
    )
    trainer.fit(module, DataLoader(Augmented(), 3, shuffle=True), DataLoader(Augmented(7), 2), ckpt_path=resumes)
    return module.net.outcome()


class Pairs(Augmented):
    def __getitem__(self, index):
        x, y, _ = super().__getitem__(index)
        return torch.cat([x, torch.tensor([float(index)])]), y


def with_keras(rank, folder):
    class Model(keras.Sequential):
        def train_step(self, data):
            fed.append((len(fed), data[0][:, -1].long().tolist()))
            return super().train_step(data)

    keras.utils.set_random_seed(rank)
    fed, model = (
        [],
        Model([keras.Input((5,)), keras.layers.Dense(16), keras.layers.Dropout(0.3), keras.layers.Dense(1)]),
    )
    model.compile("adam", "mse")
    model.fit(loader_of(Pairs()), validation_data=DataLoader(Pairs(7), 4), epochs=3, verbose=0)
    return {"weights": [weight.tolist() for weight in model.get_weights()], "fed": fed}


def assert_conforms(watch, run, ranks, function, *args):
    plain, watched = watch(None, ranks, function, *args), watch(run, ranks, function, *args)
    assert watched == plain
    assert_recorded(run, [outcome["fed"] for outcome in plain])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_of_the_users_own(watch, run, name, ranks):
    assert_conforms(watch, run, ranks, own_loop, name)
    assert ledger.open(run).coverage().select(["epoch", "repeated", "finished"]).to_pylist() == [
        {"epoch": epoch, "repeated": 0, "finished": True} for epoch in range(3)
    ]
    validation = ledger.open(run, loader="Augmented-7")
    assert validation.batches(rank=ranks - 1)["indices"].to_pylist() == [[0, 1, 2, 3], [4, 5, 6]] * 3


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("job", [with_trainer, with_lightning, with_keras])
def test_a_framework(watch, run, tmp_path, job, ranks):
    assert_conforms(watch, run, ranks, job, str(tmp_path))
    if job is with_trainer:
        assert sum(ledger.open(run).coverage()["repeated"].to_pylist()) == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate(watch, run, ranks):
    assert_conforms(watch, run, ranks, with_accelerate, False)
    assert_whole_epochs(run, 3, len(Augmented()))


def skipping_with_accelerate(rank, split_batches):
    settings = accelerate.DataLoaderConfiguration(split_batches=split_batches)
    accelerator, net = accelerate.Accelerator(cpu=True, dataloader_config=settings), Net()
    sampler = torch.utils.data.SubsetRandomSampler(range(21))
    model, optimizer, loader = accelerator.prepare(net, net.optimizer(), DataLoader(Augmented(), 4, sampler=sampler))
    for epoch in accelerator.skip_first_batches(loader, 1), loader:
        for batch in epoch:
            accelerator.backward(model(*batch))
            optimizer.step()


@pytest.mark.parametrize(("split_batches", "padding"), [(False, [0, 3]), (True, [1, 2])])
def test_accelerates_padding_is_marked_also_after_it_has_skipped(watch, run, split_batches, padding):
    watch(run, 2, skipping_with_accelerate, split_batches)
    rows = ledger.open(run).batches().to_pylist()
    lasts = {(row["epoch"], row["rank"]): row["padding"] for row in rows}
    assert lasts == {(epoch, rank): padding[rank] for epoch in (0, 1) for rank in (0, 1)}
    assert sum(row["padding"] for row in rows) == 6


def test_where_rank_0_reads_for_all_it_has_each_steps_samples(watch, run):
    plain = watch(None, 2, with_accelerate, True)
    assert watch(run, 2, with_accelerate, True) == plain
    for step in range(plain[0]["fed"][-1][0] + 1):
        fed = {index for outcome in plain for at, indices in outcome["fed"] if at == step for index in indices}
        recorded = {index for at, indices in trained(ledger.open(run)) if at == step for index in indices}
        assert recorded <= fed
        assert len(fed - recorded) <= 1  # Accelerate fills up an epoch's last batch
    assert ledger.open(run).verify() == []


class Rows(IterableDataset):
    def __init__(self, size):
        self.data = Named(size)

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


class Copying(NetForTrainer):
    def forward(self, x, y, id):
        return super().forward(x.clone(), y.clone(), id)


def with_dealt_stream(rank, folder, size, accumulate):
    net, settings = Copying(), {"max_steps": 12, "gradient_accumulation_steps": accumulate, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, use_cpu=True, **settings)
    Trainer(net, arguments, train_dataset=Rows(size), optimizers=(net.optimizer(), None)).train()
    return net.fed


@pytest.mark.parametrize(("ranks", "size", "accumulate"), [(2, 26, 1), (2, 24, 2), (3, 45, 2)])
def test_a_stream_that_the_trainer_deals_out(watch, run, tmp_path, ranks, size, accumulate):
    steps = [[] for _ in range(12)]
    for shares in zip(*watch(run, ranks, with_dealt_stream, str(tmp_path), size, accumulate), strict=True):
        ids = [index for _, indices in shares for index in indices]
        steps[shares[0][0]] += [index for index in ids if index >= ids[0]]  # it fills up an epoch's last batch
    rows = trained(ledger.open(run))
    assert [[index for at, indices in rows if at == step for index in indices] for step in range(12)] == steps
    assert rows[-1][0] == 11


class Slow(Augmented):
    def __getitem__(self, index):
        time.sleep(0.03 * (index % 7 == 0))
        return super().__getitem__(index)


def out_of_order(rank):
    net, loader = Net(), DataLoader(Slow(), 2, num_workers=2, in_order=False)
    optimizer = net.optimizer()
    for batch in loader:
        net(*batch).backward()
        optimizer.step()
    return net.fed


def test_batches_that_come_as_the_workers_finish_them(watch, run):
    [fed] = watch(run, 1, out_of_order)
    assert [indices for _, indices in fed] != sorted(indices for _, indices in fed)
    assert_recorded(run, [fed])


def trainer_to_step_7(rank, folder, resumes=None):
    return with_trainer(rank, folder, resumes, save_strategy="steps", save_steps=7)


def lightning_with_checkpoints(rank, folder, resumes=None):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    return with_lightning(rank, folder, resumes, enable_checkpointing=True, callbacks=[saving])


@pytest.mark.parametrize(
    ("job", "ranks", "checkpoint", "step"),
    [
        (trainer_to_step_7, 1, "checkpoint-7", 7),
        (trainer_to_step_7, 2, "checkpoint-7", 7),
        (lightning_with_checkpoints, 1, "step=5.ckpt", 5),
        (lightning_with_checkpoints, 2, "step=3.ckpt", 3),
    ],
)
def test_a_frameworks_resume_goes_on_from_its_checkpoint(watch, run, tmp_path, job, ranks, checkpoint, step):
    first = watch(run, ranks, job, str(tmp_path))
    second = watch(run, ranks, job, str(tmp_path), str(tmp_path / checkpoint))
    fed = [
        [entry for entry in old["fed"] if entry[0] < step] + [(step + at, indices) for at, indices in new["fed"]]
        for old, new in zip(first, second, strict=True)
    ]
    assert_recorded(run, fed)
    epochs = ledger.open(run).coverage().to_pylist()
    assert [(row["epoch"], row["missed"], row["finished"]) for row in epochs] == [
        (epoch, 0, True) for epoch in range(3)
    ]
