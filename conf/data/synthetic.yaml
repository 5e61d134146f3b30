# Points around one centre per class. Needs no download.
_target_: ledger.train.data.Synthetic
samples: 4096
features: 64
classes: 10
noise: 0.5
