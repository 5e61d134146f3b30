"""Documents that are excluded as their windows are drawn. Each document has 50 tokens."""

import itertools
import json

import pytest
import torch
from torch.utils.data import DataLoader

import ledger
from ledger import ShuffleSampler
from tests.language.test_documents import WAYS, Windows, documents, plain
from tests.language.test_iterables import get_batch


@pytest.mark.parametrize("way", WAYS)
def test_their_windows_count_as_excluded(run, tmp_path, command, way):
    with ledger.record(plain(way, 16), run, exclude=["doc-3"], **WAYS[way]) as loader:
        for _ in loader.epochs(3):
            list(loader)
        torch.save(loader.state_dict(), tmp_path / "checkpoint.pt")
    opened, gone = ledger.open(run), sum("doc-3" in documents(index) for index in range(400))
    counts = opened.coverage().select(["seen", "excluded", "padded", "missed", "repeated"]).to_pylist()
    assert counts == [{"seen": 400 - gone, "excluded": gone, "padded": gone, "missed": 0, "repeated": 0}] * 3
    assert opened.excluded().tolist() == ["doc-3"]
    assert not len(opened.audit())
    assert not opened.verify()
    statement = json.loads(command("attest", run, "--checkpoint", tmp_path / "checkpoint.pt").out)
    assert statement["predicate"]["attempts"][0]["excluded"] == ["doc-3"]


def test_worst_lists_the_document_among_billions_of_windows(run, tmp_path, command):
    data = Windows(9 * 10**9)
    with ledger.record(DataLoader(data, 8, sampler=ShuffleSampler(data, 1, 0)), run, keys=documents) as loader:
        for step, batch in enumerate(itertools.islice(loader, 20)):
            loader.log(loss=[9.0 if (step, place) == (7, 2) else 1.0 for place in range(8)])
            if step == 7:
                bad = documents(int(batch["tokens"][2, 0]))
    (tmp_path / "bad.txt").write_text(command("worst", run, "--top", len(bad), "--list").out)
    assert ledger.read_indices(tmp_path / "bad.txt") == bad


def test_a_streams_padding_is_no_repeat(run):
    get_batch.calls = 0
    torch.manual_seed(0)
    drawn = [int(start) // 100 for _ in range(40) for start in get_batch()[0][:, 0]]
    kept = [document for document in drawn if document not in (7, 8)]
    torch.manual_seed(0)
    with ledger.record(get_batch, run, exclude=["7", "8"]) as loader:
        list(itertools.islice(loader, 40))
    (row,) = ledger.open(run).coverage().to_pylist()
    assert (row["seen"], row["repeated"]) == (len(set(kept)), len(kept) - len(set(kept)))
    assert row["padded"] == len(drawn) - len(kept) > 0
    assert not len(ledger.open(run).audit())
