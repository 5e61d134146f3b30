"""Coverage-guided fuzzing. It needs `pip install atheris`, and takes libFuzzer's options:

python -m tests.helpers.fuzz_atheris frames|journal|state -max_total_time=60
"""

import importlib
import sys
import tempfile
from pathlib import Path

import atheris
import torch  # noqa: F401  (imported first, so that only the ledger is instrumented)

with atheris.instrument_imports(include=["ledger"]):
    importlib.import_module("ledger.loader.api")
    importlib.import_module("ledger.reading.run")
    from ledger.format import frames, tables

from tests.helpers.fuzz_targets import EDGES, JournalTarget, StateTarget, framed, with_word


def number(source):
    return source.PickValueInList(EDGES) if source.ConsumeBool() else source.ConsumeInt(8)


def spliced(source, data):
    at = source.ConsumeIntInRange(0, len(data))
    return data[:at] + source.ConsumeBytes(source.ConsumeIntInRange(0, 40)) + data[at + source.ConsumeUInt(1) :]


def fuzz_frames(folder):
    """The parser and the decoder alone, which is quick: the bytes as they are, and as a frame's content."""
    payloads = JournalTarget(folder).payloads

    def one(data):
        sound = payloads[len(data) % len(payloads)]
        for journal in data, framed(data), framed(data + sound[len(data) :]):
            parsed = frames.parse(journal)
            assert b"".join(framed(frame.payload) for frame in parsed.frames) == journal[: parsed.end]
            for table in tables.TABLES:
                if found := [frame.payload for frame in parsed.frames if frame.payload[0] == table.kind]:
                    tables.decode(table, 0, found).validate(full=True)

    return one


def fuzz_journal(folder):
    target = JournalTarget(folder)

    def one(data):
        source, payloads = atheris.FuzzedDataProvider(data), target.payloads.copy()
        if source.ConsumeIntInRange(0, 3) == 0:
            rows, sound = target.ask_and_recover(spliced(source, target.data)), iter(target.rows)
            assert all(row in sound for row in rows or ())
            return
        while source.remaining_bytes():
            which = source.ConsumeIntInRange(1, len(payloads) - 1)
            payloads[which] = with_word(payloads[which], source.ConsumeUInt(1), number(source))
        target.ask_and_recover(b"".join(map(framed, payloads)))

    return one


def fuzz_state(folder):
    targets = [StateTarget(folder / str(weighted), weighted) for weighted in (False, True)]

    def one(data):
        source = atheris.FuzzedDataProvider(data)
        target, changes = source.PickValueInList(targets), []
        if source.ConsumeIntInRange(0, 3) == 0:
            text = spliced(source, target.text.encode()).decode(errors="surrogateescape")
            assert target.load(text) in (None, target.rest)
            return
        while source.remaining_bytes():
            path, value = source.PickValueInList(target.paths()), number(source)
            if path[-1] in ("order", "next_order"):
                value = {"batches": [value], "epoch": number(source)}
            elif path[-1] == "phase":
                value = source.PickValueInList(["fresh", "under way", "done"])
            changes.append((path, value))
        target.load(target.forged(changes))

    return one


def main():
    targets = {"frames": fuzz_frames, "journal": fuzz_journal, "state": fuzz_state}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        one = targets[sys.argv[1]](Path(folder))
        atheris.Setup(
            [sys.argv[0], "-timeout=30", "-rss_limit_mb=2048", "-len_control=0", "-max_len=256", *sys.argv[2:]], one
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
