import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ledger.integrations.lightning import LedgerCallback
from tests.conformance.job import ACCUMULATE, SEED, Regression
from tests.helpers.devices import DEVICE

GENERATORS = torch.cuda if DEVICE == "cuda" else torch


class Module(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model = job, Regression(dropout=0.2)

    def train_dataloader(self):
        loader = self.job.loader_to_distribute()
        return self.job.record(loader) if self.job.recorded else loader

    def on_train_epoch_start(self):
        getattr(self.trainer.train_dataloader.dataset, "set_epoch", lambda _: None)(self.current_epoch)

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch)["loss"]
        self.job.feed(self.global_step, batch["index"], loss)
        return loss

    # Lightning saves no generator. Rank 0's serves all, since the ranks start alike and draw alike.

    def on_save_checkpoint(self, checkpoint):
        checkpoint["generator"] = GENERATORS.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        self.generator = checkpoint["generator"]

    def on_train_start(self):
        if self.job.resumes:  # only now, since Lightning makes its first iterator before it restores the loop
            GENERATORS.set_rng_state(self.generator)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def train(job):
    pl.seed_everything(SEED, verbose=False)
    saver = ModelCheckpoint(job.checkpoint, "last", every_n_train_steps=job.save_every, enable_version_counter=False)
    trainer = pl.Trainer(
        accelerator=DEVICE,
        devices=job.world_size,
        strategy="ddp" if job.world_size > 1 else "auto",
        max_epochs=job.epochs,
        accumulate_grad_batches=ACCUMULATE,
        callbacks=[LedgerCallback(), saver] if job.recorded else [saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module(job)
    trainer.fit(module, ckpt_path=job.checkpoint / "last.ckpt" if job.resumes else None)
    if job.recorded:
        trainer.train_dataloader.close()
    return module
