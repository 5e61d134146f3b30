import torch
from accelerate import Accelerator, DataLoaderConfiguration

from ledger.integrations.accelerate import prepare
from tests.conformance.job import ACCUMULATE, Regression
from tests.helpers.devices import HAS_GPU
from tests.helpers.framework_oracle import steps_taken


def train(job):
    seedable = DataLoaderConfiguration(**{"use_seedable_sampler": True} | job.config)
    accelerator = Accelerator(cpu=not HAS_GPU, gradient_accumulation_steps=ACCUMULATE, dataloader_config=seedable)
    model = Regression(dropout=0.2)
    adam = torch.optim.Adam(model.parameters(), 0.05)
    model, optimizer = accelerator.prepare(model, adam)
    if job.recorded:
        loader = prepare(accelerator, job.record(job.shuffled_loader()))
    else:
        loader = accelerator.prepare(job.shuffled_loader())
    if job.resumes:
        accelerator.load_state(job.checkpoint)

    for _ in range(loader.epoch if job.recorded else 0, job.epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                job.feed(steps_taken(adam), batch["index"], loss)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if job.recorded:
                loader.log(loss=loss)
            if accelerator.sync_gradients and steps_taken(adam) % job.save_every == 0:
                accelerator.save_state(job.checkpoint)
    if job.recorded:
        loader.close()
    return model
