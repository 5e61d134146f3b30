# Three sets of points around the centres of data=synthetic, mixed by weights.
_target_: ledger.train.data.Mixture
samples: 4096  # of an epoch, from all sources together
weights:
  clean: 6
  noisy: 3
  rare: 1
sources:
  clean: {_target_: ledger.train.data.Synthetic, samples: 4096, noise: 0.5, seed: 1}
  noisy: {_target_: ledger.train.data.Synthetic, samples: 2048, noise: 2.0, seed: 2}
  rare: {_target_: ledger.train.data.Synthetic, samples: 128, noise: 0.5, seed: 3}
