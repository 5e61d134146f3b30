# The digits, 36 of them with a wrong label, to try `ledger worst` on. Needs the `digits` extra.
_target_: ledger.train.data.MislabelledDigits
share: 0.02
seed: 0
shift: 0
noise: 0.05
