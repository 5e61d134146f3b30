import os
import pickle
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    OnExceptionCheckpoint,
)
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Sampler

import ledger
from ledger.integrations.lightning import LedgerCallback
from tests.helpers import framework_oracle as oracle
from tests.helpers.framework_oracle import Crash, assert_recorded, assert_whole_epochs, before, plain, since
from tests.helpers.lightning_jobs import STEPS, Module, assert_goes_on, fit, recorded, saver, trainer_with
from tests.helpers.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 3 * STEPS}], ids=["epochs", "steps"])
@pytest.mark.parametrize(
    ("when", "validates", "steps"),
    [
        ({"every_n_train_steps": 1}, False, [1, STEPS, STEPS + 3, 2 * STEPS - 1]),
        ({"every_n_train_steps": 1}, True, [STEPS, STEPS + 2]),
        ({"save_on_train_epoch_end": True}, False, [STEPS, 2 * STEPS]),
        ({"save_on_train_epoch_end": False}, True, [STEPS]),
    ],
    ids=["after a batch", "after a batch, with validation", "after an epoch", "after validation"],
)
def test_each_kind_of_checkpoint_resumes_exactly(tmp_path, when, validates, steps, limit):
    settings = {"validation": plain(13) if validates else None, **limit}
    whole = fit(recorded(tmp_path), saver(tmp_path, **when), **settings)
    assert_whole_epochs(tmp_path / "run", 3)
    for step in steps:
        resumed = fit(recorded(tmp_path), resume=tmp_path / f"step={step}.ckpt", **settings)
        assert_goes_on(whole, resumed, step)
        assert [at for at, _ in resumed.validated] == [at for at, _ in whole.validated if at > step]
        assert_recorded(tmp_path / "run", whole.fed)
        behind = ledger.open(tmp_path / "run", checkpoint=tmp_path / f"step={step}.ckpt")
        assert (behind.attempt, behind.steps) == (0, range(step))


@pytest.mark.parametrize("after_fit", [False, True])
@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 3 * STEPS}], ids=["epochs", "steps"])
def test_a_run_stopped_by_max_steps_goes_on_where_it_was_again_and_again(tmp_path, limit, after_fit):
    whole, fed, checkpoint = fit(recorded(tmp_path / "whole")), [], None
    for stop in 3, STEPS, STEPS + 2, 2 * STEPS + 1:
        module = fit(recorded(tmp_path), saver(tmp_path), resume=checkpoint, max_steps=stop)
        fed, checkpoint = fed + module.fed, tmp_path / f"step={stop}.ckpt"
        if after_fit:
            module.trainer.save_checkpoint(checkpoint)
    resumed = fit(recorded(tmp_path), resume=checkpoint, **limit)
    assert_goes_on(whole, resumed, stop)
    assert_recorded(tmp_path / "run", fed + resumed.fed)


@pytest.mark.parametrize("batches", [13, 14, 15, 16, 25])
def test_a_checkpoint_inside_a_step_repeats_that_step(tmp_path, batches):
    def crash(module):
        if len(module.fed) == batches:
            raise Crash

    whole = fit(recorded(tmp_path / "whole"))
    with pytest.raises(Crash):
        fit(recorded(tmp_path), OnExceptionCheckpoint(tmp_path), module=Module(before_batch=crash))
    assert ledger.open(tmp_path / "run").batches()["indices"][-1].as_py() == whole.fed[batches].indices
    resumed = fit(recorded(tmp_path), resume=tmp_path / "on_exception.ckpt")
    assert_goes_on(whole, resumed, whole.fed[batches].step)
    assert_recorded(tmp_path / "run", whole.fed)


def test_a_checkpoint_from_validation_in_mid_epoch_resumes(tmp_path):
    settings = {"validation": plain(13), "val_check_interval": 3}
    whole = fit(recorded(tmp_path), saver(tmp_path), **settings)
    for step in STEPS + 1, STEPS + 3:  # inside a step, and after one
        assert_goes_on(whole, fit(recorded(tmp_path), resume=tmp_path / f"step={step}.ckpt", **settings), step)
        assert_recorded(tmp_path / "run", whole.fed)


def test_limit_train_batches_ends_the_epoch_and_its_step(tmp_path):
    whole = fit(recorded(tmp_path), saver(tmp_path, every_n_train_steps=1), limit_train_batches=5)
    assert ledger.open(tmp_path / "run").batches()["epoch"].to_pylist() == whole.epochs == sorted([0, 1, 2] * 5)
    for step in 3, 4:
        resumed = fit(recorded(tmp_path), resume=tmp_path / f"step={step}.ckpt", limit_train_batches=5)
        assert_goes_on(whole, resumed, step)
        assert_recorded(tmp_path / "run", whole.fed)
    assert_goes_on(whole, fit(ledger.replay(plain(), tmp_path / "run")), 0)


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(oracle.SIZE).tolist()


def test_a_loader_without_a_length_which_lightning_reads_ahead(tmp_path):
    def loader():
        return ledger.record(DataLoader(oracle.Noisy(), 2, sampler=Endless()), tmp_path / "run", seed=1)

    whole = fit(loader(), saver(tmp_path, every_n_train_steps=4), max_steps=10)
    assert_recorded(tmp_path / "run", whole.fed)
    assert_goes_on(whole, fit(loader(), resume=tmp_path / "step=4.ckpt", max_steps=10), 4)
    assert_recorded(tmp_path / "run", whole.fed)


def test_a_peek_and_a_whole_pass_before_fit_change_nothing(tmp_path):
    whole, loader = fit(recorded(tmp_path / "whole"), max_epochs=1), recorded(tmp_path)
    next(iter(loader))
    list(loader)
    assert_goes_on(whole, fit(loader, max_epochs=1), 0)
    assert_recorded(tmp_path / "run", whole.fed)


def test_training_before_fit_needs_a_loader_of_its_own(tmp_path):
    def warm_up(loader):
        optimizer = torch.optim.SGD((net := torch.nn.Linear(3, 1)).parameters(), 0.1)
        for batch in loader:
            net(batch[0]).sum().backward()
            optimizer.step()

    warm_up(loader := recorded(tmp_path / "shared"))
    with pytest.raises(ledger.LedgerError, match=r"up to step 13.*a directory of its own"):
        fit(loader)
    with recorded(tmp_path / "own") as own:
        warm_up(own)
        assert_recorded(tmp_path / "run", fit(recorded(tmp_path), max_epochs=1).fed)


def test_the_tuner_leaves_no_trace_in_the_record(tmp_path):
    module, trainer = Module(lambda: recorded(tmp_path)), trainer_with(default_root_dir=tmp_path, limit_val_batches=0)
    module.lr = 0.05
    Tuner(trainer).lr_find(module, num_training=9, early_stop_threshold=None, update_attr=False)
    module.fed.clear()
    trainer.fit(module)
    trainer.train_dataloader.close()
    assert_recorded(tmp_path / "run", module.fed)
    assert_whole_epochs(tmp_path / "run", 3)


def test_loaders_that_are_made_anew_and_a_second_fit_go_on(tmp_path):
    whole, module = fit(recorded(tmp_path / "whole")), Module(lambda: recorded(tmp_path))
    trainer = trainer_with(max_epochs=2, reload_dataloaders_every_n_epochs=1, limit_val_batches=0)
    trainer.fit(module)
    assert module.fed == before(whole.fed, 2 * STEPS)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module)
    trainer.train_dataloader.close()
    assert [one.indices for one in module.fed] == [one.indices for one in whole.fed]
    assert_recorded(tmp_path / "run", module.fed)


def test_a_recorded_validation_loader_has_its_own_run_through_a_resume(tmp_path):
    with ledger.record(plain(10), tmp_path / "validation") as validation:
        whole = fit(recorded(tmp_path), saver(tmp_path, every_n_train_steps=10), validation=validation)
    with ledger.record(plain(10), tmp_path / "validation") as validation:
        resumed = fit(recorded(tmp_path), resume=tmp_path / "step=10.ckpt", validation=validation)
    assert resumed.validated == whole.validated[3:]
    assert ledger.open(tmp_path / "validation").batches()["indices"].to_pylist() == [one for _, one in whole.validated]
    assert_recorded(tmp_path / "run", whole.fed)


def test_a_replay_from_the_start_from_a_checkpoint_and_resumed(tmp_path):
    run = tmp_path / "run"
    whole = fit(recorded(tmp_path), saver(tmp_path, every_n_train_steps=1))
    replay = ledger.replay(plain(), run, into=tmp_path / "again")
    assert_goes_on(whole, fit(replay, saver(tmp_path / "replay", every_n_train_steps=9), max_epochs=10), 0)
    assert_recorded(tmp_path / "again", whole.fed)
    assert_goes_on(whole, fit(ledger.replay(plain(), run), resume=tmp_path / "replay/step=9.ckpt"), 9)
    for step in STEPS, 9:
        assert_goes_on(whole, fit(ledger.replay(plain(), run, start=step), resume=tmp_path / f"step={step}.ckpt"), step)
    one_step = fit(ledger.replay(plain(), run, start=9, stop=10), resume=tmp_path / "step=9.ckpt")
    assert one_step.fed == before(since(whole.fed, 9), 10)


class Manual(Module):
    """It notes the optimizer's own count of steps."""

    def __init__(self, steps, use_pl_optimizer=True):
        super().__init__()
        self.automatic_optimization, self.steps, self.use_pl_optimizer = False, steps, use_pl_optimizer

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        self.fed[-1] = self.fed[-1]._replace(step=oracle.steps_taken(self.trainer.optimizers[0]))
        if self.steps(self, batch_idx):
            self.optimizers(self.use_pl_optimizer).step()
            self.optimizers().zero_grad()
        return loss


def test_manual_optimization_may_step_where_the_ledger_says(tmp_path):
    module = Manual(lambda module, _: module.trainer.train_dataloader.current.ends_step)
    fit(recorded(tmp_path, accumulate=2), module=module, accumulate_grad_batches=1)
    assert module.global_step == 3 * STEPS
    assert_recorded(tmp_path / "run", module.fed)


@pytest.mark.parametrize("use_pl_optimizer", [True, False])
def test_manual_optimization_has_the_optimizers_steps_also_across_epochs(tmp_path, use_pl_optimizer):
    def go(loader, *callbacks, **settings):
        module = Manual(lambda _, batch_idx: batch_idx % 5 == 4, use_pl_optimizer)
        return fit(loader, *callbacks, module=module, accumulate_grad_batches=1, **settings)

    class Saving(pl.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            trainer.save_checkpoint(tmp_path / f"batch-{len(module.fed)}")

        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / f"epoch-{trainer.current_epoch}")

    whole = go(recorded(tmp_path), Saving())
    assert ledger.open(tmp_path / "run").batches(step=2)["epoch"].to_pylist() == [0] * 3 + [1] * 5
    assert_goes_on(whole, go(ledger.replay(plain(), tmp_path / "run")), 0)
    for name, step in ("batch-18", 3), ("batch-15", 2), ("batch-13", 2), ("epoch-0", 2), ("epoch-1", 4):
        assert_goes_on(whole, go(recorded(tmp_path), resume=tmp_path / name), step)
        assert_recorded(tmp_path / "run", whole.fed)


def test_lightnings_accumulation_stands_above_the_loaders(tmp_path):
    whole = fit(recorded(tmp_path, accumulate=2), accumulate_grad_batches=3, max_epochs=1)
    assert_recorded(tmp_path / "run", whole.fed)
    assert [attempt.accumulate for attempt in ledger.open(tmp_path / "run").attempts] == [3]
    with pytest.raises(ledger.LedgerError, match=r"Accumulate as that run did.*began with 3"):
        fit(ledger.replay(plain(), tmp_path / "run"))
    assert_goes_on(whole, fit(ledger.replay(plain(), tmp_path / "run"), accumulate_grad_batches=3), 0)


def test_what_cannot_be_exact_is_refused(tmp_path):
    with pytest.raises(ledger.LedgerError, match="taken apart"):
        fit(recorded(tmp_path / "e"), overfit_batches=5)
    with (
        recorded(tmp_path / "short", batch_size=13) as short,
        pytest.raises(ledger.LedgerError, match="decides the epoch"),
    ):
        trainer_with().fit(Module(), [plain(), short])


def on_two_ranks(rank, init, folder):
    class Joining(DDPStrategy):
        def setup_distributed(self):  # inside `fit`, as Lightning does, but without a port to race for
            if not dist.is_initialized():
                init()
            super().setup_distributed()

    def ddp():
        return {"strategy": Joining(), "devices": 2}

    oracle.as_launched(rank, 2)
    loader = recorded(folder, num_workers=2)
    whole = fit(loader, saver(folder, every_n_train_steps=1), **ddp())
    fit(recorded(folder / "epochs"), saver(folder / "epochs"), max_epochs=1, **ddp())
    for source, step in (folder, 6), (folder, 4), (folder / "epochs", 4):
        resumed = Module(lambda source=source: recorded(source, num_workers=1))
        trainer_with(limit_val_batches=0, **ddp()).fit(resumed, ckpt_path=source / f"step={step}.ckpt")
        resumed.trainer.train_dataloader.close()
        assert_goes_on(whole, resumed, step)
    assert_goes_on(whole, fit(ledger.replay(plain(), folder / "run"), **ddp()), 0)

    with pytest.warns(ledger.LedgerWarning, match="An epoch had 7 steps, and now has 4"):
        grown = fit(recorded(folder / "grown"), resume=folder / "grown/step=11.ckpt", validation=plain(13), **ddp())
    (folder / f"rank-{rank}").write_bytes(pickle.dumps((whole.fed, grown.fed, grown.validated)))

    def kill(module):
        if module.global_step == 7:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    killed = folder / "killed"
    fit(recorded(killed), saver(killed, every_n_train_steps=5), module=Module(before_batch=kill), **ddp())


def test_two_ranks_resume_replay_and_change_shape(tmp_path):
    alone = fit(recorded(tmp_path / "grown"), saver(tmp_path / "grown", every_n_train_steps=11), max_steps=12)
    assert run_ranks(2, on_two_ranks, tmp_path, join=False, may_die=True, deadline=240) == [None, None]
    ranks = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(2)]
    for rank, (whole, grown, validated) in enumerate(ranks):
        assert_recorded(tmp_path / "run", whole, rank)
        assert_recorded(tmp_path / "epochs/run", whole, rank)
        assert_recorded(tmp_path / "grown/run", before(alone.fed, 11 * (rank == 0)) + grown, rank)
        assert [step for step, _ in validated] == [13, 17]
    with pytest.warns(ledger.LedgerWarning, match="An epoch had 4 steps, and now has 7"):
        shrunk = fit(recorded(tmp_path / "killed"), resume=tmp_path / "killed/step=5.ckpt")
    assert_recorded(tmp_path / "killed/run", before(ranks[0][0], 5) + shrunk.fed)
    for folder in tmp_path, tmp_path / "grown", tmp_path / "killed":
        assert_whole_epochs(folder / "run", 3)

    in_turn = fit(ledger.replay(plain(), tmp_path / "run"), accumulate_grad_batches=4)
    both = sorted(ranks[0][0] + ranks[1][0], key=lambda one: one.step)
    assert [one[:2] for one in in_turn.fed] == [one[:2] for one in both]


def test_a_loss_that_the_module_logs_for_each_sample_is_kept(tmp_path):
    class PerSample(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            self.trainer.train_dataloader.log(loss=batch)
            return batch.mean() * self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    loader = ledger.record(DataLoader(torch.arange(8.0), 4), tmp_path / "run")
    trainer = pl.Trainer(max_epochs=1, callbacks=[LedgerCallback()], logger=False, enable_checkpointing=False)
    trainer.fit(PerSample(), loader)
    run = ledger.open(tmp_path / "run")
    assert run.metrics("loss")["values"].to_pylist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert run.metrics("batch_loss")["value"].to_pylist() == [1.5, 5.5]


def test_the_docs_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oracle.run_page("frameworks.md", "Lightning")
    assert_whole_epochs("runs/lightning", 2, 96)
    assert ledger.open("runs/lightning").batches()["attempt"].to_pylist() == [0] * 30 + [1] * 18
