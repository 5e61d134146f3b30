"""Every query on streams, packs and `key_of=`, against what the loop received."""

import csv
import json
import shutil
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

import ledger
from ledger.recording.recovery import recover
from tests.helpers.fuzz_targets import StreamJournalTarget, framed
from tests.helpers.streams import Files, Job, Packs, keys_in, on_rank
from tests.reading.test_report import Page, report

ODD = ["007", "7", '<b>a, "b"</b>', "=1+1", "# c", None]


class Listed(torch.utils.data.IterableDataset):
    def __init__(self, keys, field="__key__"):
        self.keys, self.field = keys, field

    def __iter__(self):
        return ({self.field: key} for key in self.keys)


def one_pass(data, path, **options):
    shutil.rmtree(path, ignore_errors=True)
    with ledger.record(DataLoader(data, 2, collate_fn=list), path, **options) as loader:
        return [sample for batch in loader for sample in batch]


def rows(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


def test_a_packed_stream_answers_by_document(tmp_path, command):
    path, expected, data = tmp_path / "run", [], Packs(noisy=False)
    with ledger.record(DataLoader(data, 2, collate_fn=list), path, exclude=["0/1"]) as loader:
        for step, batch in enumerate(loader):
            losses = [50.0 if "3/4" in pack["__key__"] else 1.0 for pack in batch]
            loader.log(loss=torch.tensor(losses))
            for index, pack, loss in zip(loader.current.indices, batch, losses, strict=True):
                expected += [(step, index, key, loss) for key in pack["__key__"]]
            if step == 2:
                loader.skip(1)
    run, times = ledger.open(path), Counter(key for _, _, key, _ in expected)
    assert rows(run.metrics(per_sample=True), "step", "index", "key", "value") == expected
    assert rows(run.samples(), "step", "index", "key") == [row[:3] for row in expected]
    assert run.batches()["keys"].combine_chunks().flatten().to_pylist() == [row[2] for row in expected]
    assert rows(run.find(["3/4", "0/1"]), "step", "index", "key") == [row[:3] for row in expected if row[2] == "3/4"]
    assert rows(run.seen(), "key", "times") == sorted(times.items())
    assert (run.excluded().tolist(), run.verify()) == (["0/1"], [])
    skipped = set(run.skips()["keys"][0].as_py()) - set(times)
    assert len(times) + len(skipped) + 1 == len(data.keys())
    counts = rows(run.coverage(), "seen", "missed", "repeated", "skipped", "excluded", "finished")
    assert counts == [(len(times), None, None, len(skipped), 1, True)]

    spike = run.spikes().to_pylist()[0]
    pack = [key for _, index, key, _ in expected if index == spike["index"]]
    assert len(pack) > 1
    assert (spike["key"], spike["keys"], spike["sample_value"]) == (pack[0], pack, 50)
    for asked in ("spikes", path), ("step", path, spike["step"]), ("step", path, spike["step"], "--samples"):
        assert " ".join(pack) in command(*asked).out
    assert pack in command("step", path, spike["step"], "--json").json["batches"][0]["keys"]
    assert "Dataset: a stream, with keys" in command("summary", path).lines
    assert command("seen", path).lines[1:] == [f"Distinct keys: {len(times)}"]
    text = Page(report(path, tmp_path).read_text()).text
    assert " , ".join(pack) in text
    assert "The dataset is a stream." in text


def test_odd_keys_stay_as_they_are_from_the_record_to_exclude(tmp_path, command):
    path, file = tmp_path / "run", tmp_path / "keys.csv"
    one_pass(Listed([*ODD, "7"]), path)
    run = ledger.open(path)
    assert run.samples()["key"].to_pylist() == [*ODD, "7"]
    assert rows(run.find(7), "index", "key") == [(1, "7"), (6, "7")]
    assert rows(run.coverage(), "seen", "repeated") == [(6, 1)]
    found = command("find", path, "007,8", "--json")
    assert ([row["index"] for row in found.json], found.err) == ([0], "warning: Never received: '8'.\n")
    assert command("seen", path, 7, 8, "--json").json == [{"key": "7", "times": 2}, {"key": "8", "times": 0}]
    totals = {"stop": 4, "dataset_length": None, "received": 7, "seen": 5, "unseen": None, "more_than_once": 1}
    assert command("seen", path, "--json").json == totals
    assert "only the keys that came" in command("seen", path, "--list", "unseen", status=2).err
    file.write_text(command("seen", path, "--list", "seen").out)
    assert ledger.read_indices(file) == sorted(ODD[:-1])
    command("export", path, file)
    with file.open() as lines:
        assert [key for row in csv.DictReader(lines) for key in json.loads(row["keys"])] == [*ODD, "7"]

    def left_by_file():
        return [
            one["__key__"] for one in one_pass(Listed(ODD[:4]), tmp_path / "less", exclude=ledger.read_indices(file))
        ]

    command("export", path, file, "--rows", "samples", "--step", 1)
    assert left_by_file() == ODD[:2]
    file.write_text("007\n")
    assert left_by_file() == ODD[1:4]
    assert [row["key"] for row in command("find", path, "--file", file, "--json").json] == ["007"]
    assert one_pass(range(9), tmp_path / "map", exclude=ledger.read_indices(file)) == [0, 1, 2, 3, 4, 5, 6, 8]


def test_recorded_keys_take_the_place_of_a_datasets(tmp_path, command):
    names = [f"data/{name}" for name in "abcd"]
    data = [{"id": "data/a"}, {"id": "data/c"}, {"id": "data/c"}, {"id": ["x", "y"]}]  # `b` is replaced
    one_pass(data, tmp_path, keys=names, key_of="id")
    run = ledger.open(tmp_path)
    assert rows(run.samples(), "index", "key") == [(0, "data/a"), (1, "data/c"), (2, "data/c"), (3, "x"), (3, "y")]
    for asked, keys in (1, ["data/c"]), ("c", ["data/c"] * 2), ("data/b", []), ("data/d", ["x", "y"]), ("y", ["y"]):
        assert run.find(asked)["key"].to_pylist() == keys
    counts = command("seen", tmp_path, 3, "c", "data/b", "data/d", "--json").json
    assert [tuple(row.values()) for row in counts] == [
        (3, None, 1),
        (None, "c", 2),
        (None, "data/b", 0),
        (None, "data/d", 1),
    ]
    assert run.seen().tolist() == [1] * 4


def test_diff_goes_by_keys_and_else_by_content(tmp_path, command):
    def diff(*sides, field="__key__", **options):
        for name, keys in zip("ab", sides, strict=True):
            one_pass(Listed(keys, field) if isinstance(keys, str | tuple) else keys, tmp_path / name, **options)
        found = ledger.open(tmp_path / "a").diff(tmp_path / "b")
        return found and (found.step, found.kind, found.only_here, found.only_there)

    assert diff("abcd", "abcd") is None
    assert diff("abcd", "abcx") == (1, "samples", ["d"], ["x"])
    assert diff("abcd", "abdc") == (1, "order", [], [])
    assert diff("abcd", "ab") == (1, "missing", ["c", "d"], [])
    assert diff((["a", "b"], ["c"]), (["a"], ["b", "c"])) == (0, "split", [], [])
    assert diff(list("abcd"), list("abxd"), key_of=str) == (1, "samples", ["c"], ["x"])
    assert diff("abcd", "abcd", field="text") is None
    assert diff("abcd", "abcx", field="text") == (1, "content", [], [])
    keyless = ledger.open(tmp_path / "a")
    assert rows(keyless.coverage(), "seen", "repeated") == [(4, None)]
    assert "key" not in keyless.samples().column_names
    assert command("seen", tmp_path / "a").lines == ["Before step 2, the loop received 4 samples."]
    for question in keyless.seen, lambda: keyless.find("a"), lambda: keyless.diff(tmp_path / "b", samples_only=True):
        with pytest.raises(ledger.LedgerError, match="keys"):
            question()


def test_ranks_in_their_own_epochs_and_an_adapted_pass(tmp_path, crews):
    job = Job(Files, noisy=False, steps=20)
    (first, states), (second, _) = crews(2, on_rank, job.run, tmp_path)
    run = ledger.open(tmp_path)
    # Rank 0 has 22 samples in 8 batches, and rank 1 has 38 in 13.
    passes = [(0, 12, 60, 0, True), (8, 19, 22 + 21, 0, False), (16, 19, 12, 0, False)]
    assert rows(run.coverage(), "first_step", "last_step", "seen", "repeated", "finished") == passes
    assert dict(rows(run.seen(), "key", "times")) == Counter(keys_in(first + second))
    assert run.verify() == []
    job.replay(tmp_path, (1, 2), ranks=[1], into=tmp_path / "replay")
    replayed = ledger.open(tmp_path / "replay")
    assert (rows(replayed.coverage(), "seen", "finished"), replayed.verify()) == ([(38, True), (21, False)], [])
    for steps, seen, finished in (9, 22 + 24 + 3, False), (13, 60, True):
        with pytest.warns(ledger.LedgerWarning):
            job.but(steps=steps).run(tmp_path, states[7], resume="adapt")
        run = ledger.open(tmp_path)
        assert rows(run.coverage(), "seen", "repeated", "finished") == [(seen, 0, finished)]
        assert run.verify() == []


def test_recover_keeps_keys_and_bookmarks_and_verify_names_their_damage(tmp_path):
    target = StreamJournalTarget(tmp_path)
    assert target.ask_and_recover(target.data) == target.rows
    shutil.copytree(tmp_path / "run", tmp_path / "sealed")
    assert not list((tmp_path / "sealed" / "journal").glob("*"))
    assert ledger.open(tmp_path / "sealed").samples() == ledger.open(tmp_path / "sound").samples()
    assert target.resume(tmp_path / "sealed") == (target.rest, True)

    # A part that another node has sealed is joined whole.
    target.read(framed(target.payloads[0]))
    shutil.rmtree(tmp_path / "sealed")
    shutil.copytree(tmp_path / "sound", tmp_path / "sealed")
    recover(tmp_path / "sealed")
    recover(tmp_path / "run", [tmp_path / "sealed"])
    assert ledger.open(tmp_path / "run").samples() == ledger.open(tmp_path / "sound").samples()
    assert target.resume(tmp_path / "run") == (target.rest, True)

    for old, new, problem in (
        (b'"workers"', b'"w0rkers"', "rank 0, step 0: A stream's bookmark is damaged"),
        (b'"],["', b'",  "', "its keys do not fit"),
        (b'"d5"', b"1234", "is damaged at step 2"),
    ):
        target.read(b"".join(framed(payload.replace(old, new)) for payload in target.payloads))
        (found,) = ledger.open(tmp_path / "run").verify()
        assert problem in found
