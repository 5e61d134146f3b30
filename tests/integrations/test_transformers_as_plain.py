"""`LedgerTrainer` beside the plain `Trainer`: other samplers, joining its job, and the options that it adds."""

import json
import random

import pytest
import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from transformers import (
    DataCollatorWithFlattening,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from typer.testing import CliRunner

import ledger
from ledger.cli.commands import app
from ledger.integrations.transformers import LedgerTrainer, LedgerTrainerMixin
from tests.helpers import framework_oracle as oracle
from tests.helpers.framework_oracle import SIZE, assert_recorded, before, since
from tests.helpers.ranks import run_ranks
from tests.helpers.transformers_jobs import (
    ROWS,
    STEPS,
    assert_goes_on,
    build,
    language_model,
    saving,
    token_loss,
    train,
)


class Repeating:
    """As TRL's: each sample several times, from a generator that runs on through the epochs."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(5)

    def __len__(self):
        return 2 * 10

    def __iter__(self):
        return (index for index in torch.randperm(SIZE, generator=self.generator)[:10].tolist() for _ in range(2))


class ByPython:
    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


class Subclassed(BatchSampler):
    """As the default of sentence-transformers. Accelerate seeds the `RandomSampler` inside it."""


class Underestimated:
    def __len__(self):
        return 9

    def __iter__(self):
        return ([at, at + 1] for at in range(0, SIZE, 2))


class Overestimated(Underestimated):
    def __len__(self):
        return 20


SAMPLERS = {
    "own generator": lambda: {"batch_size": 2, "sampler": Repeating()},
    "global generator": lambda: {"batch_size": 3, "sampler": ByPython()},
    "batch sampler": lambda: {"batch_sampler": Subclassed(RandomSampler(ROWS, generator=torch.Generator()), 2, True)},
    "more batches than its length": lambda: {"batch_sampler": Underestimated()},
    "fewer batches than its length": lambda: {"batch_sampler": Overestimated()},
    "length grouping": None,
}


def kinds(name):
    """A trainer with that sampler, plain and recorded, and its arguments."""
    if SAMPLERS[name] is None:
        return Trainer, LedgerTrainer, {"train_sampling_strategy": "group_by_length"}

    class Plain(Trainer):
        def get_train_dataloader(self):
            collate = self._get_collator_with_removed_columns(self.data_collator)
            return self.accelerator.prepare(DataLoader(ROWS, collate_fn=collate, **SAMPLERS[name]()))

    return Plain, type("Recorded", (LedgerTrainerMixin, Plain), {}), {}


def compare(folder, name, rank=0, **settings):
    """The model has dropout, so its weights also show that both draw alike from the global generator."""

    def together(*args, **more):
        trainer = train(*args, **settings | arguments | more)
        if dist.is_initialized():
            dist.barrier()
        return trainer

    plain_kind, kind, arguments = kinds(name)
    plain, ours = together(folder / "plain", plain_kind, **saving(1)), together(folder, kind, **saving(1))
    assert_goes_on(plain, ours, 0)
    last = plain.state.global_step
    for step in last // 3 + 1, 2 * last // 3:
        assert_goes_on(plain, together(folder, kind, resume=folder / f"checkpoint-{step}"), step)
    assert_recorded(folder / "ledger", plain.fed, rank)
    assert_goes_on(plain, together(folder / "again", kind, trainer={"replay": folder}), 0)
    # Global generators can be had again only for the first epoch, and the Trainer finds epochs by the length.
    for step in [1] if name in ("global generator", "length grouping", "fewer batches than its length") else [last - 2]:
        assert_goes_on(plain, together(folder / "joined", kind, resume=folder / f"plain/checkpoint-{step}"), step)
        assert_recorded(folder / "joined/ledger", since(plain.fed, step), rank)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_the_plain_batches_unbroken_resumed_replayed_and_joined(tmp_path, name):
    compare(tmp_path, name)


def on_two_ranks(rank, folder):
    oracle.as_launched(rank, 2)
    for name in filter(SAMPLERS.get, SAMPLERS):
        compare(folder / name, name, rank, ddp_backend="gloo", ddp_find_unused_parameters=False)
    # Dropout on rows of other lengths would part the ranks' generators, and the plain job's orders with them.
    settings = {
        "ddp_backend": "gloo",
        "train_sampling_strategy": "group_by_length",
        "trainer": {"data_collator": padded},
    }
    assert_goes_on(train(folder / "plain", Trainer, **settings), train(folder / "grouped", **settings), 0)


def padded(rows):
    labels = torch.tensor([row["input_ids"] + [-100] * (8 - len(row["input_ids"])) for row in rows])
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def test_so_it_does_on_two_ranks(tmp_path):
    run_ranks(2, on_two_ranks, tmp_path, deadline=280)


def test_joining_keeps_the_optimizer_and_the_schedule_and_misses_nothing(tmp_path):
    plain = train(tmp_path, Trainer, **saving(1))
    for step in STEPS, STEPS + 3:
        folder = tmp_path / f"joined at {step}"
        joined = train(folder, resume=tmp_path / f"checkpoint-{step}", **saving(12))
        assert_goes_on(plain, joined, step)
        assert_goes_on(plain, train(folder, resume=folder / "checkpoint-12"), 12)
        assert_recorded(folder / "ledger", since(plain.fed, step))
        assert ledger.open(folder).coverage()["missed"].to_pylist() == [0, 0]
        again = train(tmp_path / f"again {step}", resume=tmp_path / f"checkpoint-{step}", trainer={"replay": folder})
        assert_goes_on(plain, again, step)
    with pytest.raises(ledger.LedgerError, match=r"saved after 1.46 epochs, .* make 2.50.*between two epochs"):
        train(tmp_path / "other", resume=tmp_path / "checkpoint-10", per_device_train_batch_size=4)
    other = train(tmp_path / "other", resume=tmp_path / f"checkpoint-{STEPS}", per_device_train_batch_size=4)
    assert [at for one in other.fed for at in one.indices] == [at for one in plain.fed[13:] for at in one.indices]
    assert_recorded(tmp_path / "other/ledger", other.fed)


def test_joining_a_later_epoch_of_length_grouping_warns_and_does_what_the_plain_trainer_does(tmp_path):
    settings = {"train_sampling_strategy": "group_by_length"}
    train(tmp_path, Trainer, **settings, **saving(9))
    plain = train(tmp_path / "plain", Trainer, resume=tmp_path / "checkpoint-9", **settings)
    with pytest.warns(ledger.LedgerWarning, match="join between two epochs"):
        assert_goes_on(plain, train(tmp_path, resume=tmp_path / "checkpoint-9", **settings), 9)


class Skipping(TrainerCallback):
    def __init__(self, at, steps):
        self.at, self.steps = at, steps

    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        if state.global_step == self.at:
            train_dataloader.skip(self.steps)

    on_step_end = on_train_begin


@pytest.mark.parametrize(("at", "steps"), [(0, 3), (5, 4), (2, 5), (6, 2 * STEPS + 2)])
def test_skip_leaves_max_steps_and_the_schedule_as_they_are(tmp_path, at, steps):
    whole = train(tmp_path / "whole", num_train_epochs=5)
    settings = {"max_steps": 2 * STEPS, **saving(STEPS + 5)}
    skipped = train(tmp_path, trainer={"callbacks": [Skipping(at, steps)]}, **settings)
    assert (skipped.state.global_step, skipped.lr_scheduler.get_last_lr()[0]) == (2 * STEPS, 0)
    expected = before(whole.fed, at) + before(since(whole.fed, at + steps), 2 * STEPS + steps)
    # An older Trainer does not step where an epoch ends before its length says, so the same steps take more batches.
    fed = skipped.fed if Version(transformers.__version__) >= Version("5.27.1") else skipped.fed[: len(expected)]
    assert [one.indices for one in fed] == [one.indices for one in expected]
    assert train(tmp_path, resume=tmp_path / f"checkpoint-{STEPS + 5}", **settings).fed == since(skipped.fed, STEPS + 5)
    assert_recorded(tmp_path / "ledger", skipped.fed)


def test_the_mixin_has_no_name_that_a_subclass_could_have(tmp_path):
    plain, ours = train(tmp_path / "plain", Trainer, max_steps=1), train(tmp_path, max_steps=1)
    added = {name for name in set(dir(ours)) - set(dir(plain)) if not name.startswith("_LedgerTrainerMixin__")}
    assert added == {"bisect", "_prepare_dataset"}  # the second overrides TRL's


class SkippingByItself(LedgerTrainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return self.accelerator.skip_first_batches(dataloader, num_batches)


class SkippingAsBefore525(LedgerTrainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return transformers.trainer.skip_first_batches(dataloader, num_batches)


@pytest.mark.parametrize("kind", [SkippingByItself, SkippingAsBefore525])
def test_a_trainer_that_skips_batches_at_a_resume_does_not_skip_them_again(tmp_path, monkeypatch, kind):
    if kind is SkippingAsBefore525:
        monkeypatch.delattr(Trainer, "get_resumed_dataloader", raising=False)
    whole = train(tmp_path, kind, num_train_epochs=1, **saving(2))
    resumed = train(tmp_path, kind, num_train_epochs=1, resume=tmp_path / "checkpoint-2")
    assert_goes_on(whole, resumed, 2)
    assert_recorded(tmp_path / "ledger", whole.fed)


class Scattering(torch.nn.DataParallel):
    """Two replicas in turn on the CPU. Each gets plain copies of its half, as on GPUs."""

    def forward(self, **inputs):
        halves = [{name: one.as_subclass(torch.Tensor).chunk(2)[at] for name, one in inputs.items()} for at in range(2)]
        return {"loss": torch.stack([self.module(**half).loss.sum() for half in halves])}


@pytest.mark.parametrize("across_devices", [True, False])
def test_the_loss_under_data_parallel(tmp_path, monkeypatch, across_devices):
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    monkeypatch.setattr(torch.nn, "DataParallel", Scattering)
    rows = [{"input_ids": [at, at % 5, 1]} for at in range(24)]
    trainer = train(
        tmp_path, num_train_epochs=1, average_tokens_across_devices=across_devices, trainer={"train_dataset": rows}
    )
    halves = torch.tensor([one.loss for one in trainer.fed]).view(-1, 2)
    assert ledger.open(tmp_path).metrics("loss")["value"].to_pylist() == pytest.approx(
        halves.mean(1).tolist(), rel=1e-4
    )


def test_the_options_of_record_and_a_resume_that_drops_exclusions(tmp_path):
    keys = [f"row {at}" for at in range(SIZE)]
    options = {"keys": keys, "digest": True, "exclude": iter(["row 3", "row 17"])}
    trainer = train(tmp_path, trainer={"ledger_options": options}, **saving(8))
    assert {index for one in trainer.fed for index in one.indices} == set(range(SIZE)) - {3, 17}
    run = ledger.open(tmp_path)
    assert run.find("row 4").num_rows == 3
    assert json.loads((tmp_path / "ledger/attempts/000000.json").read_text())["digest"]
    assert "row 4" in CliRunner().invoke(app, ["find", str(tmp_path), "4"]).output
    settings = {"resume": tmp_path / "checkpoint-8", "max_steps": 9}
    train(tmp_path, trainer={"ledger_options": {"keys": keys, "exclude": [3, 17, 20]}}, **settings)
    with pytest.warns(
        ledger.LedgerWarning, match=r"1 sample\(s\) that were excluded are trained on again, such as \[3\]"
    ):
        train(tmp_path, trainer={"ledger_options": {"keys": keys, "exclude": [17, 20]}}, **settings)
    with pytest.warns(ledger.LedgerWarning) as said:
        train(tmp_path / "elsewhere", trainer={"ledger_options": {"keys": keys}}, **settings)
    assert any("this loader excludes nothing" in str(one.message) for one in said)


@pytest.mark.parametrize("insists", [False, True])
@pytest.mark.parametrize("flattened", [False, True])
def test_each_sample_has_its_own_loss(tmp_path, flattened, insists):
    parts = {"log_samples": insists} | ({"data_collator": DataCollatorWithFlattening()} if flattened else {})
    trainer, expected = build(tmp_path, num_train_epochs=1, trainer=parts), []

    def note(module, args, inputs, output):
        lengths = [len(ROWS[index]["input_ids"]) for index in trainer.get_train_dataloader().current.indices]
        pairs = (one[0].split(lengths) if flattened else one for one in (output.logits, inputs["labels"]))
        expected.extend(token_loss(logits[None], labels[None]).item() for logits, labels in zip(*pairs, strict=True))

    trainer.model.register_forward_hook(note, with_kwargs=True)
    trainer.train()
    run = ledger.open(tmp_path)
    assert run.metrics("loss")["values"].combine_chunks().flatten().to_pylist() == pytest.approx(expected, rel=1e-4)
    for name in ["loss", "batch_loss"][: 1 + insists]:
        assert run.metrics(name)["value"].to_pylist() == pytest.approx([one.loss for one in trainer.fed], rel=1e-4)


def test_log_samples_takes_the_logits_where_the_graph_hides_the_loss_and_refuses_without_them(tmp_path):
    found = {}
    for folder, insists in ("graph", False), ("hidden", False), ("logits", True):
        trainer = build(tmp_path / folder, num_train_epochs=1, trainer={"log_samples": insists})
        if folder != "graph":
            trainer.model.register_forward_hook(lambda *given: given[2].__setitem__("loss", given[2].loss.abs()))
        trainer.train()
        found[folder] = ledger.open(tmp_path / folder).metrics("loss")["values"].combine_chunks().flatten().to_pylist()
    assert (len(found["graph"]), found["hidden"]) == (SIZE, [])
    assert found["logits"] == pytest.approx(found["graph"])
    trainer = build(tmp_path, trainer={"log_samples": True})
    trainer.model.register_forward_hook(lambda module, args, output: {"loss": output.loss.abs()})
    with pytest.raises(ledger.LedgerError, match=r"fused or compiled.*Leave it off"):
        trainer.train()


@pytest.mark.parametrize("step", [6, STEPS, 2 * STEPS + 5])
def test_joining_with_exclusions_leaves_out_those_and_no_others(tmp_path, step):
    plain, bad = train(tmp_path, Trainer, **saving(step)), [1, 8, 9, 17, 25]
    joined = train(tmp_path, resume=tmp_path / f"checkpoint-{step}", trainer={"ledger_options": {"exclude": bad}})
    expected = [index for one in since(plain.fed, step) for index in one.indices if index not in bad]
    assert [index for one in joined.fed for index in one.indices] == expected
    assert joined.state.global_step == joined.state.max_steps


def test_a_state_that_a_plain_trainer_has_carried_along_is_not_resumed_from(tmp_path):
    whole = train(tmp_path, **saving(5))
    train(tmp_path / "plain", Trainer, resume=tmp_path / "checkpoint-5", **saving(5))
    assert_goes_on(whole, train(tmp_path / "plain", resume=tmp_path / "plain/checkpoint-10"), 10)


class Meddling(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        next(iter(train_dataloader))

    def on_epoch_end(self, args, state, control, train_dataloader, **kwargs):
        assert len(list(train_dataloader)) == 13

    def on_substep_end(self, args, state, control, **kwargs):
        control.should_epoch_stop |= state.global_step == 3 and not hasattr(self, "stopped")
        if control.should_epoch_stop:
            self.stopped = True


def test_callbacks_may_look_at_the_data_and_end_an_epoch_inside_a_step(tmp_path):
    settings = {"train_sampling_strategy": "sequential"}
    settings |= {"make": lambda: language_model(dropout=0), "save_strategy": "epoch"}
    plain = train(tmp_path / "plain", Trainer, trainer={"callbacks": [Meddling()]}, **settings)
    assert_goes_on(plain, train(tmp_path, trainer={"callbacks": [Meddling()]}, **settings), 0)
    assert ledger.open(tmp_path).batches(step=3)["epoch"].to_pylist() == [0, 1, 1]
    assert_recorded(tmp_path / "ledger", plain.fed)
    resumed = train(tmp_path, trainer={"callbacks": [Meddling()]}, resume=tmp_path / "checkpoint-3", **settings)
    assert_goes_on(plain, resumed, 3)
    assert_recorded(tmp_path / "ledger", plain.fed)


class OwnData(Trainer):
    def get_train_dataloader(self):
        collate = self._get_collator_with_removed_columns(self.data_collator)
        return DataLoader(ROWS[self.args.process_index :: 2], 2, collate_fn=collate)


def with_data_of_its_own(rank, folder):
    oracle.as_launched(rank, 2)
    kind, settings = type("Recorded", (LedgerTrainerMixin, OwnData), {}), {"ddp_backend": "gloo", "num_train_epochs": 1}
    local = {"ledger_options": {"local": True}, "ledger_dir": folder / f"rank {rank}"}
    plain = train(folder, OwnData, **settings)
    assert_goes_on(plain, train(folder / "whole", kind, **settings), 0)
    assert_goes_on(plain, train(folder, kind, trainer=local, **settings, **saving(2)), 0)
    dist.barrier()
    assert_goes_on(plain, train(folder, kind, trainer=local, resume=folder / "checkpoint-2", **settings), 2)
    recorded = ledger.open(local["ledger_dir"]).samples()["index"].to_pylist()
    assert [2 * index + rank for index in recorded] == [row for one in plain.fed for row in one.indices]


def test_a_loader_that_was_not_prepared_gives_each_rank_all_of_it(tmp_path):
    run_ranks(2, with_data_of_its_own, tmp_path, deadline=200)
