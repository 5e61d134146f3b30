# 1,797 handwritten digits of 8 x 8 pixels. Needs the `digits` extra.
_target_: ledger.train.data.Digits
shift: 1
noise: 0.05
