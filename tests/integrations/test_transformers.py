import os
import pickle
import runpy
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, get_worker_info
from transformers import Seq2SeqTrainer, Trainer, TrainerCallback

import ledger
from ledger.integrations.transformers import LedgerTrainer, LedgerTrainerMixin
from tests.helpers import framework_oracle as oracle
from tests.helpers.framework_oracle import SIZE, Crash, assert_recorded, assert_whole_epochs, before, since
from tests.helpers.ranks import run_ranks
from tests.helpers.transformers_jobs import (
    ROWS,
    STEPS,
    AtStep,
    assert_goes_on,
    build,
    collate,
    saving,
    train,
)


def test_it_trains_as_the_plain_trainer_does(tmp_path):
    settings = {"data_seed": 3}
    plain, ours = train(tmp_path / "plain", Trainer, **settings), train(tmp_path, **settings)
    assert_goes_on(plain, ours, 0)
    assert_recorded(tmp_path / "ledger", plain.fed)
    assert_whole_epochs(tmp_path / "ledger", 3)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        (saving(1), [STEPS, STEPS + 3, 2 * STEPS - 1]),
        ({"save_strategy": "epoch", "restore_callback_states_from_checkpoint": True}, [STEPS]),
        (saving(5) | {"max_steps": 17, "train_sampling_strategy": "group_by_length"}, [10]),
        (saving(5) | {"train_sampling_strategy": "batch_rebalance"}, [10]),
    ],
    ids=["steps", "epoch", "group_by_length", "batch_rebalance"],
)
def test_a_checkpoint_resumes_exactly(tmp_path, settings, steps):
    whole = train(tmp_path, **settings)
    for step in steps:
        resumed = train(tmp_path, resume=tmp_path / f"checkpoint-{step}", **settings | {"save_strategy": "no"})
        assert_goes_on(whole, resumed, step)
        assert_recorded(tmp_path / "ledger", whole.fed)
        behind = ledger.open(tmp_path, checkpoint=tmp_path / f"checkpoint-{step}")
        assert (behind.attempt, behind.steps) == (0, range(step))


def test_a_stop_in_mid_epoch_and_a_crash_resume_on_the_same_trainer(tmp_path):
    def crash(control):
        raise Crash

    whole = train(tmp_path / "whole")
    stop = AtStep(9, lambda control: setattr(control, "should_training_stop", True))
    trainer = train(tmp_path, save_strategy="epoch", trainer={"callbacks": [stop, AtStep(12, crash)]})
    with pytest.raises(Crash):
        trainer.train(resume_from_checkpoint=True)
    trainer.pop_callback(AtStep)
    trainer.pop_callback(AtStep)
    trainer.fed.clear()
    trainer.train(resume_from_checkpoint=True)
    assert_goes_on(whole, trainer, 9)
    assert_recorded(tmp_path / "ledger", whole.fed)


def classifier():
    sizes = {"vocab_size": SIZE, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, intermediate_size=8))


def with_classes(rows):
    batch = collate(rows)
    return {"input_ids": batch["input_ids"], "labels": batch["input_ids"][:, 0] % 2}


class OwnMean(LedgerTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class ScaledByTrainer(OwnMean):
    loss_is_scaled_for_ga = False


CLASSIFYING = {
    "make": classifier,
    "loss": torch.nn.functional.cross_entropy,
    "trainer": {"data_collator": with_classes, "train_dataset": ROWS},
}
LOSSES = {"classifier": CLASSIFYING, "own mean": {"kind": OwnMean}, "scaled": {"kind": ScaledByTrainer}}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_where_it_is_not_divided_by_the_steps_labels(tmp_path, name):
    trainer = train(tmp_path, num_train_epochs=1, **LOSSES[name])
    assert_recorded(tmp_path / "ledger", trainer.fed)


@pytest.mark.parametrize("settings", [CLASSIFYING, {}], ids=["classifier", "language model"])
def test_the_loss_of_a_compiled_model(tmp_path, settings):
    trainer = train(tmp_path, num_train_epochs=1, torch_compile=True, torch_compile_backend="eager", **settings)
    assert_recorded(tmp_path / "ledger", trainer.fed)


def in_a_worker(rows):
    assert get_worker_info().num_workers == 2
    return collate(rows)


class Own(LedgerTrainerMixin, Seq2SeqTrainer):
    """It overrides both methods that the mixin needs, and calls neither of the mixin's."""

    def __init__(self, model, args, **parts):
        args.generation_config = None
        super().__init__(model, args, **parts)

    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(ROWS, 2, collate_fn=lambda rows: collate(strip(rows))))

    def training_step(self, *args):
        return Trainer.training_step(self, *args)


def strip(rows):
    return [{"input_ids": row["input_ids"]} for row in rows]


class Excluding(LedgerTrainer):
    def get_train_dataloader(self):
        return ledger.record(super().get_train_dataloader(), self.args.output_dir, exclude=[25])


def test_subclasses_and_the_loader_arguments(tmp_path):
    own = train(tmp_path, Own, num_train_epochs=1, trainer={"ledger_dir": tmp_path / "own"})
    assert_recorded(tmp_path / "own", own.fed)
    assert own.fed[0].indices == [0, 1]
    train(tmp_path / "excluding", Excluding, num_train_epochs=1)
    assert_whole_epochs(tmp_path / "excluding", 1, 25)
    settings = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "dataloader_drop_last": True}
    parts = {"data_collator": in_a_worker, "eval_dataset": ROWS[:4]}
    trainer = build(tmp_path, per_device_train_batch_size=4, eval_strategy="epoch", trainer=parts, **settings)
    assert len(list(trainer.get_train_dataloader())) == 6  # a look at the data records nothing
    trainer.train()
    assert [len(one.indices) for one in trainer.fed] == [4] * 18
    assert_recorded(tmp_path / "ledger", trainer.fed)


class Staged(list):
    def set_epoch(self, epoch):
        self.epochs.append(epoch)


class Probing(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        assert self.trainer.get_train_dataloader() is train_dataloader
        if train_dataloader.batch_size > 3 and state.global_step == 5:
            raise RuntimeError("CUDA out of memory.")


def test_auto_find_batch_size_starts_again_and_a_dataset_hears_its_epoch(tmp_path):
    data, probing = Staged(ROWS), Probing()
    data.epochs = []
    settings = {"auto_find_batch_size": True, "per_device_train_batch_size": 4, "num_train_epochs": 2}
    trainer = probing.trainer = build(tmp_path, trainer={"train_dataset": data, "callbacks": [probing]}, **settings)
    with pytest.warns(ledger.LedgerWarning, match="starts again at step 0"):
        trainer.train()
    assert data.epochs == [0, 1, 0, 1]
    assert_recorded(tmp_path / "ledger", trainer.fed[9:])
    assert_whole_epochs(tmp_path / "ledger", 2)


def test_a_replay_from_the_start_from_a_checkpoint_and_resumed(tmp_path):
    run, again, checkpoint = tmp_path / "ledger", tmp_path / "again", tmp_path / "checkpoint-9"
    whole = train(tmp_path, **saving(9))
    assert_goes_on(whole, train(again, data_seed=99, trainer={"replay": run}), 0)
    assert_recorded(again / "ledger", whole.fed)
    later = tmp_path / "later"
    assert_goes_on(whole, train(later, resume=checkpoint, trainer={"replay": run}, **saving(9)), 9)
    assert_goes_on(whole, train(later, resume=later / "checkpoint-18", trainer={"replay": run}), 18)
    assert_recorded(later / "ledger", since(whole.fed, 9))
    with ledger.replay(whole.get_train_dataloader(), run, start=9, stop=10) as one_step:
        trainer = train(tmp_path, resume=checkpoint, trainer={"replay": one_step})
    assert trainer.fed == before(since(whole.fed, 9), 10)
    assert_recorded(run, whole.fed)


def test_what_cannot_be_exact_is_refused(tmp_path):
    train(tmp_path, max_steps=2, **saving(2))
    checkpoint = tmp_path / "checkpoint-2"
    with pytest.raises(ledger.LedgerError, match="had 26 samples, and now has 20"):
        train(tmp_path, resume=checkpoint, trainer={"train_dataset": ROWS[:20]})
    changed = {"replay": tmp_path / "ledger", "train_dataset": ROWS[::-1]}
    with pytest.raises(ledger.LedgerError, match="exact=False"):
        train(tmp_path / "changed", max_steps=2, trainer=changed)
    assert train(tmp_path / "anyway", max_steps=2, trainer=changed | {"ledger_options": {"exact": False}}).fed
    with pytest.raises(ledger.LedgerError, match="split_batches"):
        train(tmp_path, accelerator_config={"split_batches": True})
    with pytest.raises(ledger.LedgerError, match="not a list"):
        build(tmp_path, trainer={"replay": ROWS})
    assert ledger.open(tmp_path / "ledger").steps == range(2)


def on_two_ranks(rank, folder):
    def together(*args, **settings):
        trainer = train(*args, ddp_backend="gloo", ddp_find_unused_parameters=False, **settings)
        dist.barrier()
        return trainer

    oracle.as_launched(rank, 2)
    whole = together(folder, dataloader_num_workers=2, **saving(2))
    for step in 6, 4:
        assert_goes_on(whole, together(folder, resume=folder / f"checkpoint-{step}", dataloader_num_workers=1), step)
    assert_goes_on(whole, together(folder / "again", trainer={"replay": folder / "ledger"}), 0)
    variants = LOSSES | {name: {"train_sampling_strategy": name} for name in ("group_by_length", "batch_rebalance")}
    variants["each rank's own labels"] = {"average_tokens_across_devices": False}
    others = {name: together(folder / name, num_train_epochs=1, **more).fed for name, more in variants.items()}
    with pytest.warns(ledger.LedgerWarning, match="An epoch had 7 steps, and now has 4"):
        grown = together(folder / "grown", resume=folder / "grown/checkpoint-10", **saving(2))
    assert_goes_on(grown, together(folder / "grown", resume=folder / "grown/checkpoint-14"), 14)
    (folder / f"rank-{rank}").write_bytes(pickle.dumps((whole.fed, grown.fed, others)))

    def kill(control):
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    together(folder / "killed", trainer={"callbacks": [AtStep(7, kill)]}, **saving(5))


def test_two_ranks_resume_replay_and_change_shape(tmp_path):
    alone = train(tmp_path / "grown", **saving(2))
    assert run_ranks(2, on_two_ranks, tmp_path, may_die=True, deadline=270) == [None, None]
    ranks = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(2)]
    for rank, (whole, grown, others) in enumerate(ranks):
        assert_recorded(tmp_path / "ledger", whole, rank)
        assert_recorded(tmp_path / "grown/ledger", before(alone.fed, 10 * (rank == 0)) + grown, rank)
        for name, fed in others.items():
            assert_recorded(tmp_path / name / "ledger", fed, rank)
    with pytest.warns(ledger.LedgerWarning, match="An epoch had 4 steps, and now has 7"):
        shrunk = train(tmp_path / "killed", resume=tmp_path / "killed/checkpoint-5")
    assert_recorded(tmp_path / "killed/ledger", before(ranks[0][0], 5) + shrunk.fed)
    for folder in tmp_path, tmp_path / "grown", tmp_path / "killed":
        assert_whole_epochs(folder / "ledger", 3)
    assert_whole_epochs(tmp_path / "group_by_length/ledger", 1)


def test_the_docs_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = oracle.run_page("frameworks.md", "Transformers")
    assert_whole_epochs("runs/gpt/ledger", 2, 48)

    def trainer(**options):
        return LedgerTrainer(page["model"], page["arguments"], train_dataset=page["rows"], **options)

    def train(name, **options):
        trainer(ledger_dir=name, **options).train()
        return ledger.open(name)

    with ledger.replay(trainer().get_train_dataloader(), "runs/gpt/ledger", start=8, stop=9, into="one") as one_step:
        trainer(replay=one_step).train("runs/gpt/checkpoint-8")
    assert ledger.open("one").steps == range(8, 9)
    assert train("again", replay="runs/gpt/ledger").diff("runs/gpt/ledger") is None
    samples = train("samples", log_samples=True, ledger_options={"exclude": [3, 17]})
    assert samples.metrics("loss", per_sample=True).num_rows == 2 * 46


def test_the_example_is_killed_resumes_and_finds_the_garbled_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["distilgpt2.py", str(tmp_path)])
    runpy.run_path(str(oracle.ROOT / "examples/distilgpt2.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "6 steps in 2 attempts; the resume repeated 2 batches." in printed
    assert printed.endswith("row 7: zq Vx7 plimb &&& orth kkj 0x3f wug\n")
    assert_whole_epochs(tmp_path / "ledger", 1, 12)
    shutil.rmtree(tmp_path)  # the checkpoint is large


def test_it_records_to_a_url_and_replays_from_it(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = train(tmp_path / "out", trainer={"ledger_dir": url}, max_steps=4)
    assert_recorded(url, whole.fed)
    assert_goes_on(whole, train(tmp_path / "again", trainer={"replay": url}, max_steps=4), 0)
    with pytest.raises(ledger.LedgerError, match="Give a local output_dir"):
        build(url)
    assert not list(tmp_path.rglob("s3:*"))
