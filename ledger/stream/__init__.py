"""Reading an `IterableDataset` as the plain loader does, and bringing it back to a point that it has passed.

Start at `source.py` for a loader's stream, `worker.py` for what runs beside the dataset, `reader.py` for one pass, and
`catching_up.py` for a resume or a replay.
"""
