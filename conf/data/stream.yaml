# The points of data=synthetic as an IterableDataset, each with a key.
_target_: ledger.train.data.SyntheticStream
samples: 4096
features: 64
classes: 10
noise: 0.5
seed: ${seed}
