from functools import partial

from transformers import Trainer, TrainingArguments

from ledger.integrations.transformers import LedgerTrainer
from tests.conformance.job import ACCUMULATE, BATCH_SIZE, SEED, Regression
from tests.helpers.devices import HAS_GPU, keep_to_one_gpu


def train(job):
    keep_to_one_gpu()
    arguments = TrainingArguments(
        str(job.folder),
        num_train_epochs=job.epochs,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATE,
        dataloader_drop_last=job.drop_last,
        max_steps=job.max_steps,
        dataloader_num_workers=job.workers,
        accelerator_config=dict(job.config),
        learning_rate=0.05,
        save_steps=job.save_every,
        seed=SEED,
        use_cpu=not HAS_GPU,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
    )
    model = Regression(dropout=0.2)
    kind = partial(LedgerTrainer, ledger_options=job.options, replay=job.replays) if job.recorded else Trainer
    trainer = kind(model, arguments, train_dataset=job.dataset())
    if job.sampler() is not None:
        trainer._get_train_sampler = lambda *_: job.sampler()

    def note(module, args, batch, output):
        job.feed(trainer.state.global_step, batch["index"], output["loss"])

    model.register_forward_hook(note, with_kwargs=True)
    trainer.train(resume_from_checkpoint=job.resumes)
    return model
