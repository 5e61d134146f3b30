"""What each kind of data has to provide, and what the kinds have in common.

A kind has a `Setup`, a `Plan`, a `Schedule` and `PlainDraws`, which are here, a `Resumer` and a `Fetcher`. The
kinds are in `ledger/indexed`, `ledger/stream` and `ledger/replaying`.

The other files are what a `Setup` is made of: its options, its shard, its seed, its shuffling, and the
step of the rank that has come furthest.

Nothing tests a part's type. The rules for passes ask only `Setup.is_replay`, since a replay cannot be steered.
"""
