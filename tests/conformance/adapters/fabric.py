import torch
from lightning.fabric import Fabric

from tests.conformance.job import ACCUMULATE, SEED, Regression
from tests.helpers.devices import DEVICE
from tests.helpers.framework_oracle import steps_taken


def train(job):
    fabric = Fabric(accelerator=DEVICE, devices=job.world_size, strategy="ddp" if job.world_size > 1 else "auto")
    fabric.launch()
    fabric.seed_everything(SEED, verbose=False)
    model = Regression(job.dropout)
    adam = torch.optim.Adam(model.parameters(), 0.05)
    model, optimizer = fabric.setup(model, adam)
    loader = fabric.setup_dataloaders(job.loader_to_distribute())
    state = {"model": model, "optimizer": optimizer}
    if job.recorded:
        loader = state["data"] = job.record(loader, accumulate=ACCUMULATE)
    if job.resumes:
        fabric.load(job.checkpoint, state)

    for _ in range(loader.epoch if job.recorded else 0, job.epochs):
        for number, batch in enumerate(loader, 1):
            ends_step = loader.current.ends_step if job.recorded else number % ACCUMULATE == 0 or number == len(loader)
            loss = model(**batch)["loss"]
            job.feed(steps_taken(adam), batch["index"], loss)
            fabric.backward(loss / ACCUMULATE)
            if job.recorded:
                loader.log(loss=loss)
            if ends_step:
                optimizer.step()
                optimizer.zero_grad()
                if steps_taken(adam) % job.save_every == 0:
                    fabric.save(job.checkpoint, state)
    if job.recorded:
        loader.close()
    return model
