"""Packs of rows: values for each key, and runs in which a number names a row. The oracle is what the loop had."""

import itertools
from collections import Counter

import pyarrow.parquet
import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.loader.framework import record_options
from ledger.loader.making import record_with

SIZES = [1, 3, 2, 4, 1, 1, 2, 3] * 5
EDGES = [100, *(100 + edge for edge in itertools.accumulate(SIZES))]
PACKS = [{"rows": list(range(start, stop))} for start, stop in itertools.pairwise(EDGES)]
BAD = PACKS[27]["rows"][2]


def loss_of(row):
    return 90.0 if row == BAD else 2 + row % 7 / 100


def packed(path, **options):
    plain = DataLoader(PACKS, 2, collate_fn=list)
    return record_with(plain, path, record_options() | {"numbers_are_keys": True, "key_of": "rows"} | options)


def train(loader, steps=None):
    """Every third step has a value only for each pack. Returns each row that came, with its value."""
    had = []
    for batch in itertools.islice(loader, steps):
        rows = [row for pack in batch for row in pack["rows"]]
        if loader.current.step % 3:
            loader.log(loss=list(map(loss_of, rows)), rate=0.5)
            had += [(str(row), loss_of(row)) for row in rows]
        else:
            loader.log(loss=[2.25, 2.5])
            had += [(str(row), value) for pack, value in zip(batch, (2.25, 2.5), strict=True) for row in pack["rows"]]
    return had


def pairs(table, name="loss"):
    return list(zip(table["key"].to_pylist(), table[name].to_pylist(), strict=True))


@pytest.mark.parametrize("is_closed", [True, False])
def test_each_key_has_its_own_value(run, tmp_path, command, is_closed):
    with packed(run) as loader:
        had = train(loader)
        loader.close() if is_closed else loader.state_dict()
        opened = ledger.open(run)
        assert pairs(opened.metrics("loss", per_sample=True), "value") == had
        assert pairs(opened.find([key for key, _ in had[::3]], values=True)) == had[::3]
        command("export", run, tmp_path / "values.parquet", "--rows", "values")
        assert pairs(pyarrow.parquet.read_table(tmp_path / "values.parquet")) == had
        assert sorted(pairs(opened.worst(top=999), "mean")) == had
        assert pairs(opened.worst(top=1), "mean") == [(str(BAD), 90)]
        (spike,) = opened.spikes().to_pylist()
        assert spike["key"] == str(BAD)
        assert spike["keys"] == [str(row) for row in sorted(PACKS[27]["rows"], key=loss_of, reverse=True)]


def test_the_values_of_keys_are_no_name_of_their_own(run, tmp_path, command):
    with packed(run) as loader:
        train(loader)
    opened = ledger.open(run)
    assert Counter(opened.metrics(superseded=True)["name"].to_pylist()) == {"loss": 20, "rate": 13}
    assert command("summary", run, "--json").json["metrics"] == ["loss", "rate"]
    (batch,) = command("step", run, 1, "--json").json["batches"]
    assert list(batch["metrics"]) == ["loss", "rate"]
    means = [sum(map(loss_of, pack["rows"])) / len(pack["rows"]) for pack in PACKS[2:4]]
    assert batch["sample_metrics"] == {"loss": pytest.approx(means)}
    assert opened.verify() == []
    command("report", run, tmp_path / "report.html")
    assert f"<code>{BAD}</code>" in (tmp_path / "report.html").read_text().partition("worst of 2")[2][:40]
