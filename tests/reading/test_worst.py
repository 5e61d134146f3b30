"""Ranking samples by their logged values, and the tables that give each sample its values."""

import csv
import random
from collections import defaultdict
from statistics import median_high

import numpy as np
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

import ledger
from ledger.format import finished
from ledger.reading.queries.usual import Usual
from ledger.train.data import MislabelledDigits
from tests.helpers import trainer_jobs
from tests.helpers.reading_runs import KEYS, log_series, plain_loader, sample_loss
from tests.helpers.reading_runs import story as story


def log_each(path, loss, loader, epochs=1, **options):
    """`loss` is a function of the step and the batch. Returns each sample's values."""
    logged = defaultdict(list)
    with ledger.record(loader, path, **options) as loader:
        for _ in range(epochs):
            for batch in loader:
                values = loss(loader.current.step, batch).double()
                loader.log(loss=values)
                for index, value in zip(loader.current.indices, values.tolist(), strict=True):
                    logged[index].append(value)
    return logged


def test_wrong_labels_with_the_settings_of_the_demo(tmp_path):
    trainer_jobs.train(tmp_path, "run_dir=run", "data=mislabelled", "epochs=6", "batch_size=16", ranks=2)
    run, wrong = ledger.open(tmp_path / "run"), set(MislabelledDigits().wrong)
    means = run.metrics(per_sample=True).group_by("index").aggregate([("value", "mean")])
    by_mean = wrong.intersection(means.sort_by([("value_mean", "descending")])["index"][:36].to_pylist())
    found = wrong.intersection(run.worst(top=36)["index"].to_pylist())
    assert len(wrong) == 36
    assert len(found) >= max(0.8 * 36, len(by_mean))


def test_a_late_bad_sample_outranks_the_first_steps_of_a_falling_loss(run):
    late = list(plain_loader(2000, 8).sampler)[1500::100]
    noise = torch.rand(2000, generator=torch.Generator().manual_seed(0))

    def loss(step, batch):
        return 2 + 9 / (1 + step / 10) + noise[batch] / 2 + 3 * torch.isin(batch, torch.tensor(late))

    logged = log_each(run, loss, plain_loader(2000, 8))
    assert not set(late) & set(sorted(logged, key=logged.get)[-100:])
    assert sorted(ledger.open(run).worst(top=5)["index"].to_pylist()) == sorted(late)


def levels_by_the_book(values, size):
    medians = [median_high(values[at : at + size]) for at in range(0, len(values) - size + 1, size)]
    ends = medians[:1] * 2 + medians + medians[-1:] * 2
    levels = [median_high(ends[min(at // size, len(medians) - 1) :][:5]) if medians else 0 for at in range(len(values))]
    mirrored = np.pad(values, 7, "reflect").tolist()
    return [median_high(mirrored[at : at + 15]) if at < 128 else level for at, level in enumerate(levels)]


@given(st.lists(st.integers(1, 400), min_size=1, max_size=8), st.sampled_from([1, 100]))
def test_what_is_usual_does_not_depend_on_the_pieces(sizes, step_size):
    values = np.random.default_rng(sum(sizes)).normal(size=sum(sizes))
    usual = Usual(step_size)
    found = [*map(usual.take, np.split(values, np.cumsum(sizes)[:-1])), usual.take(values[:0], is_last=True)]
    assert np.concatenate(found).tolist() == levels_by_the_book(values.tolist(), max(64, step_size))


@pytest.mark.parametrize("kind", ["dense", "sparse", "keys"])
def test_the_columns_are_those_of_a_plain_count(run, monkeypatch, kind):
    monkeypatch.setattr(finished, "_RECORD_BATCH_BYTES", 2000)
    rng = random.Random(0)
    order = [rng.randrange(60) for _ in range(403)]
    loader = DataLoader(range(10**9 if kind == "sparse" else 60), 5, sampler=order)
    options = {"key_of": lambda sample: f"k{sample}" if sample % 2 else None} if kind == "keys" else {}
    noise = iter(torch.randn(2 * len(order), generator=torch.Generator().manual_seed(0)).tolist())
    logged = log_each(run, lambda _, batch: torch.tensor([next(noise) for _ in batch]), loader, 2, **options)
    values = ledger.open(run).metrics(per_sample=True)["value"].to_pylist()
    excess = np.bincount(order * 2, np.subtract(values, levels_by_the_book(values, 64)))
    expected = [
        {"index": index, "key": f"k{index}" if kind == "keys" and index % 2 else None}
        | {"score": pytest.approx(excess[index] / (len(own) + 1)), "times": len(own)}
        | {"mean": pytest.approx(np.mean(own)), "last": own[-1]}
        for index, own in sorted(logged.items(), key=lambda item: -excess[item[0]] / (len(item[1]) + 1))
    ]
    assert ledger.open(run).worst(top=1000).to_pylist() == expected
    assert ledger.open(run).worst(top=7).to_pylist() == expected[:7]
    assert sum(ledger.open(run).worst(top=1000, epoch=1)["times"].to_pylist()) == len(order)


class Documents(IterableDataset):
    """Packs of 8 tokens. Those of document 150, which is in four packs, are junk."""

    def __iter__(self):
        rng = random.Random(0)
        sizes = [24 if number == 150 else rng.randint(1, 12) for number in range(400)]
        tokens = [number for number, size in enumerate(sizes) for _ in range(size) if ledger.unseen(f"={number}")]
        return (torch.tensor(tokens[at : at + 8]) for at in range(0, len(tokens) - 7, 8))


def test_a_document_in_several_packs_comes_before_its_neighbours_and_can_be_excluded(run, tmp_path, command):
    def record(path, **options):
        def loss(step, batch):
            return 2 + 6 / (1 + step) + 4 * (batch == 150).double().mean(1)

        keys = lambda pack: [f"={number}" for number in pack.unique().tolist()]  # noqa: E731
        log_each(path, loss, DataLoader(Documents(), 4), key_of=keys, **options)
        return ledger.open(path)

    first = record(run).worst().to_pylist()[0]
    assert (first["index"], first["key"], first["times"]) == (None, "=150", 4)
    (tmp_path / "bad.txt").write_text(command("worst", run, "--top", 1, "--list").out)
    again = record(tmp_path / "again", exclude=ledger.read_indices(tmp_path / "bad.txt"))
    assert len(again.find("=150")) == 0 < len(again.find("=151"))


def test_a_key_in_a_dataset_with_indices_is_listed_as_a_key(run, command):
    loader = DataLoader([[at // 3, (at + 1) // 3] for at in range(90)], 6, collate_fn=torch.tensor)
    log_each(run, lambda _, batch: (batch == 20).sum(1), loader, key_of=lambda pack: sorted(set(pack)))
    assert ledger.open(run).worst(top=1).select(["index", "key"]).to_pylist() == [{"index": 62, "key": "20"}]
    assert command("worst", run, "--top", 1, "--list").lines == ["key", "20"]


def test_a_sample_that_is_not_finite_is_first_and_spoilt_steps_are_left_out(story):
    with pytest.warns(ledger.LedgerWarning, match="2 step.*from step 32 on"):
        found = ledger.open(story.path, attempt=0).worst(top=3).to_pylist()
    first = [story.first[2 * 31 + 1]["indices"][2], story.first[2 * 17]["indices"][1]]
    assert [(row["index"], row["key"]) for row in found[:2]] == [(index, KEYS[index]) for index in first]
    assert found[0]["score"] == np.inf > found[1]["score"] > 10 > found[2]["score"]


def test_it_says_what_it_needs(run, tmp_path, story):
    with pytest.raises(ledger.LedgerError, match=r"one value per batch.*reduction='none'.*into=OTHER"):
        log_series(run, [1.0, 2.0]).worst()
    with ledger.replay(plain_loader(64, 2), run, into=tmp_path / "other") as loader:
        for batch in loader:
            loader.log(loss=batch)
    assert len(ledger.open(tmp_path / "other").worst()) == 4
    for arguments, why in [
        ({"name": "los"}, "It has 'loss', 'lr'"),
        ({"epoch": 7}, "in that epoch"),
        ({"top": 0}, "top must be"),
    ]:
        with pytest.raises(ledger.LedgerError, match=why):
            ledger.open(story.path).worst(**arguments)


def test_the_value_of_a_batch_of_one_is_its_samples(run):
    with ledger.record(plain_loader(40, 1), run) as loader:
        for batch in loader:
            loader.log(loss=float(batch == 17))
    assert ledger.open(run).worst(top=1)["index"].to_pylist() == [17]


def with_values(notes):
    return [
        (row["step"], row["rank"], index, pytest.approx(sample_loss(row["step"], index)))
        for row in notes
        for index in row["indices"]
    ]


def test_find_and_export_give_each_delivery_its_values(story, command, tmp_path):
    expected = [(*row, 0.5 if row[0] < 20 else None) for row in with_values(story.history)]
    spike = story.first[2 * 17]["indices"][1]
    expected = [(17, 0, spike, 60, 0.5) if row[:3] == (17, 0, spike) else row for row in expected]
    columns = "step", "rank", "index", "loss", "lr"
    command("export", story.path, tmp_path / "all.parquet", "--rows", "values")
    exported = pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist()
    assert [tuple(map(row.get, columns)) for row in exported] == expected
    found = command("find", story.path, spike, KEYS[5], "--values", "--json").json
    assert found == [row for row in exported if row["index"] in (5, spike)]
    rolled_back = ledger.open(story.path).find(story.first[2 * 24]["indices"][3], superseded=True, values=True)
    assert {"step": 24, "superseded": True, "lr": 0.5} in rolled_back.select(["step", "superseded", "lr"]).to_pylist()


def test_logged_names_neither_replace_our_columns_nor_become_formulas(run, command, tmp_path):
    with ledger.record(plain_loader(8), run) as loader:
        for _ in loader:
            loader.log(step=1.5, **{"=cmd()": 1.0})
            loader.log(step=2.5)
    command("export", run, tmp_path / "all.csv", "--rows", "values")
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))
    assert [(row["step"], row["step (logged)"], row["'=cmd()"]) for row in rows[3:5]] == [
        ("0", "2.5", "1"),
        ("1", "2.5", "1"),
    ]
    assert ledger.open(run).find(0, values=True)["step (logged)"].to_pylist() == [2.5]


def test_a_filter_that_matches_nothing_says_so(story, command, tmp_path):
    error = command("export", story.path, tmp_path / "none.csv", "--rows", "values", "--epoch", 7).err
    assert "No row matches --epoch 7" in error
    assert "steps 0 to 33, epochs 0 to 2 and ranks 0 to 1" in error
    assert command("export", story.path, tmp_path / "some.csv", "--epoch", 2).err == ""


def test_a_batch_of_one_whose_values_were_squeezed_to_a_scalar(run):
    with ledger.record(DataLoader(torch.arange(9), 4), run) as loader:
        for batch in loader:
            loader.log(loss=((batch == 8) * 50.0 + 1).squeeze(), rate=0.1)
    assert ledger.open(run).worst(top=1)["index"].to_pylist() == [8]
    with pytest.raises(ledger.LedgerError, match="none per sample"):
        ledger.open(run).worst("rate")


def test_batches_of_one_that_lost_their_sample(run):
    plain = DataLoader([1, None, 9, 2], 1, collate_fn=lambda samples: [one for one in samples if one is not None])
    with ledger.record(plain, run) as loader:
        for batch in loader:
            loader.log(loss=float(sum(batch)))
    assert ledger.open(run).worst()["index"].to_pylist() == [2, 3, 0]


@pytest.mark.parametrize("top", [1, 7, 500])
def test_samples_that_came_once_are_ranked_with_those_that_came_again(tmp_path, top):
    order = torch.randint(300, (400,), generator=torch.Generator().manual_seed(0)).tolist()
    losses = torch.rand(50, 8, generator=torch.Generator().manual_seed(1))
    found = []
    for length in 300, 9 * 10**9:
        log_each(tmp_path / str(length), lambda step, _: losses[step], DataLoader(range(length), 8, sampler=order))
        found.append(ledger.open(tmp_path / str(length)).worst(top=top).sort_by("index").to_pylist())
    assert found[0] == found[1]
    assert len(found[0]) == min(top, len(set(order)))
