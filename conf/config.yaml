# Settings of `python -m ledger.train`. docs/config.md describes each one.
defaults:
  - data: synthetic
  - model: mlp
  - optimizer: adamw
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_

run_dir: null  # a directory or a bucket's URL; holds the ledger, the checkpoints and the resolved config
seed: 0
epochs: 3
batch_size: 32  # on each rank
accumulate: 1  # batches per optimizer step
workers: 0  # DataLoader workers of each rank
seeding: batch  # batch, sample or off

loss:  # must give one value per sample
  _target_: torch.nn.CrossEntropyLoss
  reduction: none

checkpoint:
  every: 50  # steps
  keep: null  # how many of the newest to keep; null keeps all

replay: null  # a run to replay
exact: true  # with false, a replay takes batches whose content is not the recorded one
bisect: null  # print the samples that caused the spike at this step of the run, and write nothing
start: null  # go back to this step, through the last checkpoint at or before it
stop: null  # end before this step
skip: 0  # at `start`, pass over the data of this many steps
exclude: []  # indices or keys to leave out, or a file of them
resume: exact  # or adapt, to go on when the data has changed on purpose

# Hydra writes nothing: ranks that start a second apart would each get a folder of their own.
hydra:
  run:
    dir: .
  output_subdir: null
  help:
    app_name: ledger.train
