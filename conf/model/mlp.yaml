_target_: ledger.train.models.MLP
features: 64
hidden: 128
classes: 10
dropout: 0.1
