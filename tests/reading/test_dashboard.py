"""`export --tensorboard`, as TensorBoard reads it, and beside what the frameworks write themselves."""

import html
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.data import ConcatDataset, DataLoader
from transformers import Trainer

import ledger
from ledger.format.tables import PACES
from ledger.reading.scan.history import open_history
from ledger.reading.scan.known_checkpoints import resumed_steps, saved_steps
from tests.helpers import lightning_jobs, transformers_jobs
from tests.helpers.pages import Page
from tests.helpers.reading_runs import KEYS, log_series
from tests.helpers.reading_runs import story as story

WAIT = "wait for data/seconds"
MARKUP = "# a *b* ![](x.png) <img src=x> &amp;\n```\n[c](d)\n````\n\n<!-- | e |"
TEXTS = [MARKUP if at == 61 else f"plain text {at}" for at in range(80)]


def events_in(folder):
    """For each name, its values by step."""
    reader = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()
    found = {tag: {one.step: one.value for one in reader.Scalars(tag)} for tag in reader.Tags()["scalars"]}
    for tag in reader.Tags()["tensors"]:
        assert reader.SummaryMetadata(tag).plugin_data.plugin_name == "text"
        found[tag] = {one.step: one.tensor_proto.string_val[0].decode() for one in reader.Tensors(tag)}
    return found


@pytest.fixture
def export(command, tmp_path):
    def call(run, *flags):
        command("export", run, tmp_path / "logs/ledger", "--tensorboard", *flags)
        return events_in(tmp_path / "logs/ledger")

    return call


def test_sources_and_waits_stand_at_the_last_step_of_their_stretch(run, export):
    data = ConcatDataset([torch.arange(60.0), torch.arange(40.0) / 64])
    with ledger.record(DataLoader(data, 4, sampler=ledger.MixtureSampler(data, {"web": 3, "code": 1})), run) as loader:
        for _, losses in zip(range(25), loader, strict=False):
            loader.log(loss=losses)
    found = export(run, "--every", 10, "--step-offset", 1)
    for row in ledger.open(run).sources(every=10).to_pylist():
        for name in "loss", "share":
            assert found[f"{name} by source/{row['source']}"][min(25, row["step"] + 10)] == pytest.approx(row[name])
    waited = open_history(run).read(PACES).to_pylist()[-1]
    assert found[WAIT][25] == pytest.approx(waited["waited"] / 1000 / waited["steps"])


def test_spikes_are_those_of_the_history_and_a_second_export_replaces_the_first(story, export, tmp_path):
    (tmp_path / "logs/ledger").mkdir(parents=True)
    (other := tmp_path / "logs/ledger/events.out.tfevents.1700000000.host").touch()
    first = export(story.path, "--attempt", 0)
    worst = story.first[2 * 17]["indices"][1]
    assert first["spikes in loss/001"][17].splitlines()[4].startswith(f"index {worst}  {KEYS[worst]}  loss")
    assert "The ledger's step 31 to 33, epoch 2, rank 1" in first["spikes in loss/002"][31]
    assert math.isnan(first["mean/loss"][31])
    second = export(story.path)
    assert "spikes in loss/002" not in second
    assert list(second["mean/loss"]) == list(range(34))
    assert sorted(other.parent.iterdir())[1:] == [other]
    assert {row["name"] for row in ledger.open(story.path).dashboard().to_pylist()} == set(second)


def test_the_samples_text_is_no_markdown(run, export):
    with ledger.record(DataLoader(TEXTS, 4), run, keys=[f"*{at}*" for at in range(80)]) as loader:
        for texts in loader:
            loader.log(loss=[50.0 if text == MARKUP else 1.0 for text in texts])
    shown = markdown_to_safe_html(export(run, "--data", f"{__name__}:TEXTS")["spikes in loss/001"][15])
    assert Page(shown).tags == ["pre", "code"]
    assert "index 61  *61*  loss 50" in shown
    assert " ".join(MARKUP.split()) in " ".join(html.unescape(shown).split())


def test_it_needs_no_torch(story, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from ledger.cli import main; main(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, "export", story.path, tmp_path, "--tensorboard"], check=True)
    assert len(events_in(tmp_path)["mean/loss"]) == 34


def test_bad_input_is_refused(run, command, tmp_path, monkeypatch):
    log_series(run, [1.0] * 3)
    (tmp_path / "file").touch()
    for output, flags, message in [
        (tmp_path / "x.csv", ["--every", 2], "--every goes only with --tensorboard"),
        (tmp_path / "logs", ["--tensorboard", "--rank", 0], "--rank is for tables"),
        (tmp_path / "logs", ["--tensorboard", "--name", "cost"], "no logged value named 'cost'"),
        (tmp_path / "file", ["--tensorboard"], "Cannot write to"),
        (run / "batches/logs", ["--tensorboard"], "among the files of the run"),
    ]:
        assert message in command("export", run, output, *flags, status=2).err
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "`tensorboard` extra" in command("export", run, tmp_path / "logs", "--tensorboard", status=2).err
    assert not (tmp_path / "logs").exists()


def train_with_trainer(rank, folder, *kind, resume=None, **settings):
    """Each step is one sample, so that no mean depends on how it is weighted."""
    usual = {"gradient_accumulation_steps": 1, "max_steps": 6, "logging_steps": 1, "report_to": ["tensorboard"]}
    usual |= {"per_device_train_batch_size": 1, **transformers_jobs.saving(2)}
    trainer = transformers_jobs.build(folder, *kind, **usual | settings)
    trainer.model_accepts_loss_kwargs = False
    trainer.train(resume and str(resume))


def trainers_losses(folder):
    return {
        step: loss for logs in sorted(folder.glob("runs/*")) for step, loss in events_in(logs)["train/loss"].items()
    }


def test_a_trainers_steps_and_checkpoints(tmp_path, export, command):
    folder = tmp_path / "tuned"
    train_with_trainer(0, folder)
    train_with_trainer(0, folder, resume=folder / "checkpoint-2")
    assert export(folder)["mean/loss"] == pytest.approx(trainers_losses(folder), rel=1e-5)
    history = open_history(folder)
    assert (resumed_steps(history), saved_steps(history)) == ([2], [2, 4, 6])
    command("report", folder, tmp_path / "report.html")
    assert "<h1>tuned</h1>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("saves", [[], [2, 4, 6]])
def test_a_watched_trainers_steps_checkpoints_and_waits(run, tmp_path, export, watch, saves):
    watch(run, 1, partial(train_with_trainer, save_strategy="steps" if saves else "no"), tmp_path / "tuned", Trainer)
    found = export(run)
    assert found["mean/loss"] == pytest.approx(trainers_losses(tmp_path / "tuned"), rel=1e-5)
    waits = ledger.open(run).metrics("wait").to_pylist()
    assert found[WAIT] == pytest.approx({row["step"] + 1: row["value"] for row in waits})
    assert saved_steps(open_history(run)) == saves


class Logging(lightning_jobs.Module):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss.detach()


@pytest.mark.parametrize("is_automatic", [True, False])
def test_lightnings_steps_before_and_after_a_resume(tmp_path, export, is_automatic):
    theirs = {}
    for version, resume in enumerate([None, tmp_path / "step=4.ckpt"]):
        module, logger = Logging(), TensorBoardLogger(tmp_path, "theirs", version)
        module.automatic_optimization = is_automatic
        settings = {
            "max_epochs": 2,
            "logger": logger,
            "log_every_n_steps": 1,
            "accumulate_grad_batches": 1 + is_automatic,
        }
        saver = lightning_jobs.saver(tmp_path, every_n_train_steps=4)
        lightning_jobs.fit(lightning_jobs.recorded(tmp_path), saver, resume=resume, module=module, **settings)
        theirs |= events_in(logger.log_dir)["loss"]
        # Lightning logs a step's last batch, and the export the mean of them all.
        lasts = {row["step"]: row["value"] for row in ledger.open(tmp_path / "run").metrics("loss").to_pylist()}
        numbers = export(tmp_path / "run")["mean/loss"]
        assert [theirs[number] for number in numbers] == pytest.approx(list(lasts.values()), rel=1e-5)
