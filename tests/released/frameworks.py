"""Two-rank jobs under the frameworks, and what a release put into their checkpoints in the middle of an epoch.

`python -m tests.released.frameworks FILE` writes that, with the release that is to be frozen installed.
"""

import json
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, SubsetRandomSampler
from transformers import TrainingArguments

import ledger
from ledger.integrations.lightning import LedgerCallback
from ledger.integrations.transformers import LedgerTrainer
from tests.helpers.framework_oracle import as_launched
from tests.helpers.ranks import run_ranks

SIZE, STEPS_IN_EPOCH, SAVED_STEP = 40, 5, 7


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.fed = torch.nn.Parameter(torch.ones(())), []

    def forward(self, input_ids):
        self.fed.append(input_ids[:, 0].tolist())
        return {"loss": self.weight * input_ids.float().mean()}


def first_tokens(rows):
    return {"input_ids": torch.tensor([row["input_ids"][:1] for row in rows])}


def transformers_job(folder, strategy, entry=None):
    """Returns the batches, and the ledger's entry in the checkpoint. Given an `entry`, it resumes from that."""
    path = folder / f"checkpoint-{SAVED_STEP}/trainer_state.json"
    dist.barrier()  # the other rank may still be reading the checkpoint, at the end of the job before
    if entry is not None and dist.get_rank() == 0:
        state = json.loads(path.read_text())
        state["stateful_callbacks"]["ledger"] = entry
        path.write_text(json.dumps(state))
    dist.barrier()
    settings = {"per_device_train_batch_size": 4, "save_steps": SAVED_STEP, "train_sampling_strategy": strategy}
    arguments = TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", disable_tqdm=True, report_to=[], **settings)
    rows, model = [{"input_ids": [at] * (1 + at % 7)} for at in range(SIZE)], Model()
    LedgerTrainer(model, arguments, first_tokens, rows).train(entry and str(path.parent))
    dist.barrier()
    return model.fed, json.loads(path.read_text())["stateful_callbacks"]["ledger"]


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(batch[:, None])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def lightning_job(folder, order, entry=None):
    path = folder / f"step={SAVED_STEP}.ckpt"
    dist.barrier()  # the other rank may still be reading the checkpoint, at the end of the job before
    if entry is not None and dist.get_rank() == 0:
        torch.save(torch.load(path) | {"ledger": entry}, path)
    dist.barrier()
    sampler = {"sampler": SubsetRandomSampler(range(SIZE))} if order == "own" else {"shuffle": order == "shuffled"}
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=SAVED_STEP)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, module = (
        pl.Trainer(accelerator="cpu", devices=2, max_epochs=3, callbacks=[LedgerCallback(), saver], **quiet),
        Module(),
    )
    with ledger.record(DataLoader(range(SIZE), 4, **sampler), folder / "run", seed=3, shard=True) as loader:
        trainer.fit(module, loader, ckpt_path=entry and path)
    dist.barrier()
    return module.model.fed, torch.load(path)["ledger"]


JOBS = {
    **{f"transformers {name}": (transformers_job, name) for name in ("random", "group_by_length")},
    **{f"lightning {name}": (lightning_job, name) for name in ("shuffled", "in order", "own")},
}


def freeze(rank, folder):
    as_launched(rank, 2)
    return {name: job(folder / name, variant) for name, (job, variant) in JOBS.items()}


if __name__ == "__main__":
    from tests.released import frameworks

    with tempfile.TemporaryDirectory() as scratch:
        ranks = run_ranks(2, frameworks.freeze, Path(scratch), deadline=240)
    frozen = {name: {"entry": ranks[0][name][1], "fed": [one[name][0][:SAVED_STEP] for one in ranks]} for name in JOBS}
    Path(sys.argv[1]).write_text(json.dumps(frozen) + "\n")
