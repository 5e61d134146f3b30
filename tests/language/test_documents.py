"""Windows over a file of tokens, in which each document has 50."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import ledger
from ledger import LedgerError, LedgerWarning, ShuffleSampler

WINDOW = 8


def documents(index):
    return [f"doc-{number}" for number in range(index // 50, (index + WINDOW - 1) // 50 + 1)]


class Windows(Dataset):
    def __init__(self, length=400, notes=False):
        self.length, self.notes = length, notes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.notes:
            ledger.note(documents(index))
        return {"tokens": torch.arange(index, index + WINDOW), "noise": torch.rand(())}


def of_tokens(sample):
    return documents(int(sample["tokens"][0]))


WAYS = {"keys": {"keys": documents}, "key_of": {"key_of": of_tokens}, "note": {}}


def plain(way, batch_size=4, shuffle=True, **options):
    data = Windows(notes=way == "note")
    return DataLoader(data, batch_size, sampler=ShuffleSampler(data, 1, 0) if shuffle else None, **options)


def content(batches):
    return [(batch["tokens"][:, 0].tolist(), batch["noise"].tolist()) for batch in batches]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("batch_size", "workers"), [(4, 0), (1, 0), (4, 2)])
def test_a_document_is_found_ranked_and_excluded_for_the_windows_to_come(run, way, batch_size, workers):
    make, stop = lambda: plain(way, batch_size, num_workers=workers), 100 // batch_size
    with ledger.record(make(), run, **WAYS[way]) as loader:
        before = []
        for batch in itertools.islice(loader, stop):
            assert loader.current.keys == list(map(documents, loader.current.indices))
            loader.log(loss=(batch["tokens"] // 50 == 3).float().mean(1))
            before += content([batch])
        state = loader.state_dict()
    assert ledger.open(run).worst(top=1)["key"].to_pylist() == ["doc-3"]
    had = [start for starts, _ in before for start in starts if "doc-3" in documents(start)]
    assert ledger.open(run).find("doc-3")["index"].to_pylist() == had

    after = []
    for count in 30 // batch_size, None:
        with ledger.record(make(), run, exclude=["doc-3"], **WAYS[way]) as loader:
            loader.load_state_dict(state)
            for batch in itertools.islice(loader, count):
                assert loader.current.indices == batch["tokens"][:, 0].tolist()
                after += content([batch])
            state = loader.state_dict()
    assert not any("doc-3" in documents(start) for starts, _ in after for start in starts)
    rows = ledger.open(run).batches(step=range(stop, 999)).to_pylist()
    planned = [starts for starts, _ in content(plain(way, batch_size))][stop:]
    assert [row["indices"][: batch_size - row["padding"]] for row in rows] == [
        [start for start in starts if "doc-3" not in documents(start)] for starts in planned
    ]
    assert all(len(starts) == batch_size for starts, _ in after)
    assert content(ledger.replay(make(), run)) == before + after
    assert not len(ledger.open(run).audit())
    assert not ledger.open(run).verify()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("document", ["doc-0", "doc-3", "doc-7"])
def test_a_document_that_fills_many_batches_in_a_row(run, way, document):
    with ledger.record(plain(way, shuffle=False), run, exclude=[document], **WAYS[way]) as loader:
        starts = [start for batch in loader for start in batch["tokens"][:, 0].tolist()]
    assert len(starts) == 400
    assert max(map(starts.count, starts)) <= 4
    assert set(starts) == {start for start in range(400) if document not in documents(start)}


@pytest.mark.parametrize("name", [documents, lambda index: f"doc-{index // 50}"])
def test_a_function_is_called_only_for_the_samples_that_are_drawn(run, name):
    asked, data = [], Windows(9 * 10**9)
    make = lambda: DataLoader(data, 4, sampler=ShuffleSampler(data, 1, 0))  # noqa: E731
    bad = f"doc-{int(next(iter(make()))['tokens'][2, 0]) // 50}"
    with ledger.record(make(), run, keys=lambda index: asked.append(index) or name(index), exclude=[bad]) as loader:
        assert len(list(itertools.islice(loader, 10))) == 10
    assert len(asked) < 60
    assert not len(ledger.open(run).find(bad))
    assert ledger.open(run).batches(step=0)["padding"].to_pylist() == [1]


def test_exclusions_that_are_dropped_or_have_no_keys_to_go_by(run):
    with ledger.record(plain("keys"), run, keys=documents, exclude=["doc-3"]) as loader:
        list(itertools.islice(loader, 3))
        state = loader.state_dict()
    with ledger.record(plain("keys"), run, keys=documents) as loader, pytest.warns(LedgerWarning, match="doc-3"):
        loader.load_state_dict(state)
    with ledger.record(plain("keys"), run, exclude=["doc-3"]) as loader, pytest.raises(LedgerError, match="no keys"):
        next(iter(loader))


def test_notes_follow_their_samples_through_a_subset_and_in_a_stream(run, tmp_path):
    class Packs(IterableDataset):
        def __iter__(self):
            for start in range(0, 400, 15):
                for document in documents(start):
                    ledger.note(document)
                yield start

    with ledger.record(DataLoader(Subset(Windows(notes=True), [45, 3, 99]), 2), run) as loader:
        assert [loader.current.keys for _ in loader] == [[documents(45), documents(3)], [documents(99)]]
    with ledger.record(DataLoader(Packs(), 4), tmp_path / "stream") as loader:
        for batch in loader:
            keys = [[key] if isinstance(key, str) else key for key in loader.current.keys]
            assert keys == list(map(documents, batch.tolist()))
    assert ledger.note(["where nothing records"]) is None


class Packs(Dataset):
    """Each has three rows, and asks which are wanted."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = range(3 * index, 3 * index + 3)
        rows = [row for row in rows if ledger.unseen(row)] or list(rows)
        ledger.note(rows)
        return rows


def test_a_dataset_with_indices_takes_a_row_out_of_its_pack_also_in_a_replay(run):
    make = lambda: DataLoader(Packs(), 2, collate_fn=lambda packs: list(packs))  # noqa: E731
    with ledger.record(make(), run, exclude=["1", "6", "7", "8"]) as loader:
        batches = list(loader)
    assert batches == [[[0, 2], [3, 4, 5]], [[9, 10, 11], [9, 10, 11]], [[12, 13, 14], [15, 16, 17]]]
    assert list(ledger.replay(make(), run)) == batches


def on_rank(rank, path, way):
    data = Windows(101, notes=way == "note")
    with ledger.record(
        DataLoader(data, 4, sampler=ShuffleSampler(data)), path, exclude=["doc-2"], **WAYS[way]
    ) as loader:
        return [(batch["tokens"][:, 0].tolist(), loader.current.indices, loader.current.padding) for batch in loader]


@pytest.mark.parametrize("way", WAYS)
def test_several_ranks_and_their_padding(crews, run, way):
    for rank, batches in enumerate(crews(3, on_rank, run, way)):
        assert all(starts == indices for starts, indices, _ in batches)
        planned = list(ShuffleSampler(range(101), 3, rank))[: 33 if rank == 2 else 34]
        real = [start for starts, _, padding in batches for start in starts[: len(starts) - padding]]
        assert real == [start for start in planned if start < 93]


def test_a_value_for_each_key_is_replaced_by_a_later_one_for_each_pack(run):
    with ledger.record(DataLoader(Packs(), 2, collate_fn=list), run) as loader:
        for number, _ in enumerate(itertools.islice(loader, 2)):
            loader.log(loss=torch.arange(6.0))
            if number:
                loader.log(loss=[7, 8])
    assert ledger.open(run).metrics("loss", per_sample=True)["value"].to_pylist() == [*range(6), 7, 7, 7, 8, 8, 8]
