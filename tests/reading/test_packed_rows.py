"""Packs of rows: values for each key, and runs in which a number names a row. The oracle is what the loop had."""

import itertools
from collections import Counter

import pyarrow.parquet
import pytest
from torch.utils.data import DataLoader

import ledger
from ledger import LedgerWarning
from ledger.loader.framework import record_options
from ledger.loader.making import record_with
from tests.helpers.pages import Page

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


def test_a_number_names_a_row_and_never_a_pack(run, tmp_path, command):
    with packed(run) as loader:
        had = [key for key, _ in train(loader, 15)]
    opened = ledger.open(run)
    (found,) = opened.find(BAD).to_pylist()
    assert (found["index"], found["pack"], found["key"], found["step"]) == (BAD, 27, str(BAD), 13)
    assert not len(opened.find(27))
    assert opened.samples()["index"].to_pylist() == list(map(int, had))
    assert opened.seen().to_pylist() == [{"key": key, "times": 1} for key in sorted(had)]
    assert opened.worst(top=1)["index"].to_pylist() == opened.spikes()["index"].to_pylist() == [BAD]
    assert command("seen", run, BAD, 27, "--json").json == [{"key": str(BAD), "times": 1}, {"key": "27", "times": 0}]
    assert command("seen", run, "--list", "seen").lines == ["key", *sorted(had)]
    assert "packed rows" in command("seen", run, "--list", "unseen", status=2).err
    assert command("seen", run).lines == ["Before step 15, the loop received 30 packs.", f"Distinct rows: {len(had)}"]
    assert command("worst", run, "--top", 1, "--list").lines == ["key", str(BAD)]
    assert [row["index"] for row in command("find", run, "90:103", "--json").json] == [100, 101, 102]
    assert len(opened.find(range(102, 10**12))) == len(had) - 2
    assert {"Dataset: 40 packs, with keys", "Packs in each epoch"} <= set(command("summary", run).lines)
    assert "ind" not in command("step", run, 13, "--samples").out
    ledger.show(DataLoader(PACKS, 2, collate_fn=list), run, samples=[BAD]).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(f"{row} (loss {loss_of(row):.4g})" in Page(page).text for row in PACKS[27]["rows"])
    assert "index 27" not in page
    assert opened.excluded().tolist() == []


def test_steps_without_keys_make_an_answer_incomplete(run, command):
    with ledger.record(DataLoader(PACKS, 2, collate_fn=list), run) as loader:
        list(itertools.islice(loader, 5))
        state = loader.state_dict()
    with packed(run, exclude=[str(BAD)]) as loader:
        loader.load_state_dict(state)
        list(loader)
    for question in ledger.Run.seen, lambda opened: opened.find(101):
        with pytest.warns(LedgerWarning, match="incomplete: steps 0 to 4"):
            question(ledger.open(run))
    answer = command("find", run, 101)
    assert "Never" not in answer.out + answer.err
    last = str(EDGES[-1] - 1)
    assert command("seen", run, 101, last, "--json").json == [{"key": "101", "times": None}, {"key": last, "times": 1}]
    assert ledger.open(run).excluded().tolist() == [str(BAD)]
