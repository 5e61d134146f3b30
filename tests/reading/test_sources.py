"""What each source has given. The oracle is a tally that the loop keeps of the samples themselves."""

import itertools
import json
import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

import ledger
from ledger import LedgerError, LedgerWarning, MixtureSampler

LENGTHS = {"web": 40, "code": 13, "math": 5, "<b>books": 21}
MIXES = {"web": 3, "code": 1, "math": 0.5}, {"<b>books": 1, "math": 0, "web": 2}, {"code": 1, "web": 1}


def data_of(names, lengths=LENGTHS):
    return ConcatDataset([[(name, number) for number in range(lengths[name])] for name in names])


def mixed(weights, batch_size=4):
    data = data_of(weights)
    return DataLoader(data, batch_size, sampler=MixtureSampler(data, weights), collate_fn=list)


def loss_of(sample):
    return len(sample[0]) + sample[1] / 64


def train(path, loaders, steps=12, **options):
    """Goes on through the loaders, each time from a state that two more steps have followed."""
    had, state = [], None
    for plain in loaders:
        with warnings.catch_warnings(), ledger.record(plain, path, resume="adapt", **options) as loader:
            warnings.simplefilter("ignore", LedgerWarning)
            if state:
                loader.load_state_dict(state)
                del had[-2:]
            for at, batch in enumerate(itertools.islice(loader.forever(), steps + 2)):
                loader.log(loss=list(map(loss_of, batch)), tokens=[number for _, number in batch])
                had.append(batch)
                state = loader.state_dict() if at == steps - 1 else state
    return had, state


def tallied(batches, names, lengths=LENGTHS):
    samples, found = [sample for batch in batches for sample in batch], []
    for name in names:
        own = [sample for sample in samples if sample[0] == name]
        row = {"source": name, "samples": len(own), "share": len(own) / len(samples)}
        row |= {"passes": lengths and len(own) / lengths[name], "tokens": sum(number for _, number in own)}
        found.append(pytest.approx(row | {"loss": np.mean(list(map(loss_of, own))) if own else None}))
    return found


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixture") / "run"
    return path, *train(path, map(mixed, MIXES))


def test_sources_come_and_go(story, command):
    path, had, _ = story
    opened = ledger.open(path)
    assert opened.sources().to_pylist() == tallied(had, LENGTHS)
    over_time = opened.sources(every=5)
    assert over_time["step"].to_pylist() == [step for step in range(0, len(had), 5) for _ in LENGTHS]
    expected = [row for step in range(0, len(had), 5) for row in tallied(had[step : step + 5], LENGTHS)]
    assert over_time.drop_columns("step").to_pylist() == expected
    assert command("sources", path, "--every", 5, "--json").json == over_time.to_pylist()
    assert command("sources", path, "--attempt", 0, "--json").json[2]["source"] == "math"
    assert command("summary", path, "--json").json["sources"] == opened.sources().to_pylist()
    assert [attempt.weights for attempt in opened.attempts] == [[(0, mix)] for mix in MIXES]
    assert {"Attempt 1: web 2, <b>books 1, math 0", "Sources"} <= set(command("summary", path).lines)
    assert not len(opened.audit())
    assert not opened.verify()


def test_an_index_follows_its_sample_through_the_changes(story):
    path, had, _ = story
    opened, present = ledger.open(path), list(data_of(MIXES[-1]))
    times = Counter(sample for batch in had for sample in batch)
    assert opened.seen().tolist() == [times[sample] for sample in present]
    for index in 0, 12, 13, 52:
        steps = [step for step, batch in enumerate(had) for sample in batch if sample == present[index]]
        assert opened.find(index)["step"].to_pylist() == steps
    now = opened.samples()["index_now"].to_pylist()
    assert now == [present.index(sample) if sample in present else None for batch in had for sample in batch]
    worst = opened.worst(top=99).to_pylist()
    assert {row["index"]: row["mean"] for row in worst} == {at: loss_of(present[at]) for at in now if at is not None}


def test_the_report_and_the_statement(story, tmp_path, command):
    path, _, state = story
    command("report", path, tmp_path / "report.html")
    section = (tmp_path / "report.html").read_text().partition('id="sources"')[2].partition("</section>")[0]
    assert (section.count("<svg"), section.count("&lt;b&gt;books"), section.count("<b>")) == (2, 2, 0)
    torch.save({"data": state}, tmp_path / "checkpoint.pt")
    command("attest", path, "--checkpoint", tmp_path / "checkpoint.pt", "--output", tmp_path / "statement.json")
    attempts = json.loads((tmp_path / "statement.json").read_text())["predicate"]["attempts"]
    assert [attempt["weights"] for attempt in attempts] == [[{"fromSample": 0, "weights": mix}] for mix in MIXES]


@pytest.mark.parametrize("is_stream", [False, True])
def test_source_of_names_the_source(run, is_stream):
    class Samples(IterableDataset):
        def __iter__(self):
            return itertools.chain.from_iterable(mixed(MIXES[0]))

    plain = DataLoader(Samples(), 4, collate_fn=list) if is_stream else mixed(MIXES[0])
    with ledger.record(plain, run, source_of=lambda sample: sample[0]) as loader:
        had = []
        for batch in itertools.islice(loader, 9):
            loader.log(loss=list(map(loss_of, batch)), tokens=[number for _, number in batch])
            had.append(batch)
    assert ledger.open(run).sources().to_pylist() == tallied(had, sorted(MIXES[0]), None)


def test_a_batchs_value_counts_only_where_it_has_one_source(run, command):
    lengths, losses = {"a": 8, "b": 6, "c": 1, "d": 9}, defaultdict(list)
    with ledger.record(DataLoader(data_of(lengths, lengths), 4, collate_fn=list), run) as loader:
        for step, batch in enumerate(loader):
            loader.log(loss=step, tokens=100, share=1)
            if len(names := {name for name, _ in batch}) == 1:
                losses[names.pop()].append(step)
    found = ledger.open(run).sources().to_pydict()
    assert found["source"] == ["list-0", "list-1", "list-2", "list-3"]
    assert found["loss"] == [np.mean(losses[name]) if name in losses else None for name in lengths]
    assert found["tokens"] == [200, None, None, None]
    assert found["share (logged)"] == [1, 1, None, 1]
    assert "reduction='none'" in command("sources", run).err


def test_padding_counts_for_no_source(run):
    keys = lambda index: [f"doc-{index % 5}"]  # noqa: E731
    with ledger.record(mixed(MIXES[0]), run, keys=keys, exclude=["doc-2"]) as loader:
        for batch in itertools.islice(loader, 20):
            loader.log(loss=list(map(loss_of, batch)), tokens=[number for _, number in batch])
    gone = list(data_of(MIXES[0]))[2::5]
    had = [[sample for sample in batch if sample not in gone] for batch in itertools.islice(mixed(MIXES[0]), 20)]
    assert ledger.open(run).sources().to_pylist() == tallied(had, MIXES[0])


def test_values_by_key_count_for_their_packs_source(run):
    packs = ConcatDataset([[{"rows": [1, 2, 3]}, {"rows": [4]}], [{"rows": [5, 6]}]])
    with ledger.record(DataLoader(packs, 3, collate_fn=list), run, key_of="rows") as loader:
        for _ in loader:
            loader.log(loss=[1, 2, 3, 10, 5, 6], tokens=[1, 2, 3, 10, 5, 6])
    found = ledger.open(run).sources().to_pydict()
    assert (found["samples"], found["tokens"], found["loss"]) == ([2, 1], [16, 11], [4, 5.5])


def test_a_part_without_a_name_keeps_its_number(run):
    names, state = ("web", "code", "math"), None
    for some in names, names[1:], ("<b>books", "code", "web"):
        with warnings.catch_warnings(), ledger.record(DataLoader(data_of(some), 8), run, resume="adapt") as loader:
            warnings.simplefilter("ignore", LedgerWarning)
            state and loader.load_state_dict(state)
            list(loader)
            state = loader.state_dict()
    found = ledger.open(run).sources().to_pydict()
    assert dict(zip(found["source"], found["passes"], strict=True)) == {
        f"list-{at}": n for at, n in enumerate([2, 3, 2, 1])
    }


def test_a_thousand_sources_of_ten_billion_samples(run, tmp_path, command):
    data = ConcatDataset([range(number * 10**7, (number + 1) * 10**7) for number in range(1000)])
    weights = {f"s{number}": 1 + number % 9 for number in range(1000)}
    with ledger.record(DataLoader(data, 256, sampler=MixtureSampler(data, weights)), run) as loader:
        counts = Counter(int(sample) // 10**7 for batch in itertools.islice(loader, 12) for sample in batch)
    opened = ledger.open(run)
    assert opened.sources()["samples"].to_pylist() == [counts[number] for number in range(1000)]
    assert opened.coverage()["seen"].to_pylist() == [12 * 256]
    assert not len(opened.audit())
    command("report", run, tmp_path / "report.html")
    assert "other (992)" in (tmp_path / "report.html").read_text()


def test_a_run_without_sources(run, story, command):
    with ledger.record(DataLoader(range(4)), run) as loader:
        list(loader)
    assert "source_of=" in command("sources", run, status=2).err
    assert command("summary", run, "--json").json["sources"] == []
    with pytest.raises(LedgerError, match="every"):
        ledger.open(story[0]).sources(every=0)
