"""One module for each framework, with a function `train(job)` that returns the trained model.

It trains as the framework's own manual says, and differs with `job.recorded` only as this project's page says. It
saves a checkpoint every `job.save_every` steps, goes on from the last if `job.resumes`, and calls `job.feed` for each
batch. A framework that cannot repeat its own shuffle gets `job.repeatable_loader()`.
"""
