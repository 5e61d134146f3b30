import torch
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from tests.conformance.job import ACCUMULATE, BATCH_SIZE, EPOCHS, Regression, Samples
from tests.ecosystem.cpu_deepspeed import deepspeed


def train(job):
    """The plain side has the loader that `training_data=` gives, and ours the one that the manual gives."""
    config = {"train_micro_batch_size_per_gpu": BATCH_SIZE, "gradient_accumulation_steps": ACCUMULATE}
    config |= {"dataloader_drop_last": job.drop_last, "zero_optimization": {"stage": 1}}
    model, data = Regression(), Samples()
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.05),
        training_data=None if job.recorded else data,
        config=config,
    )
    if job.recorded:
        plain = DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data), drop_last=job.drop_last)
        loader = ledger.record(plain, job.run, accumulate=ACCUMULATE)
    if job.resumes:
        loader.load_state_dict(engine.load_checkpoint(job.checkpoint)[1]["data"])

    for epoch in range(loader.epoch if job.recorded else 0, EPOCHS):
        if not job.recorded:
            loader.data_sampler.set_epoch(epoch)
        for number, batch in enumerate(loader, 1):
            if job.recorded:
                engine.set_gradient_accumulation_boundary(loader.current.ends_step)
            elif len(loader) % ACCUMULATE:  # or the engine would carry the short step into the next epoch
                engine.set_gradient_accumulation_boundary(number % ACCUMULATE == 0 or number == len(loader))
            loss = engine(**batch)["loss"]
            job.feed(engine.global_steps, batch["index"], loss)
            engine.backward(loss)
            engine.step()
            if job.recorded:
                loader.log(loss=loss)
                if loader.current.ends_step and loader.step % job.save_every == 0:
                    engine.save_checkpoint(job.checkpoint, client_state={"data": loader.state_dict()})
    if job.recorded:
        loader.close()
    return model
