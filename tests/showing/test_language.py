"""Showing the samples of loops without a DataLoader, and of windows whose keys are noted or drawn."""

import itertools
import re

import pytest
import torch
from torch.utils.data import DataLoader

import ledger
from tests.helpers.pages import Page
from tests.language import test_documents as windows
from tests.language.test_iterables import SOURCES, fresh, get_batch


def as_text(ids):
    return f"<<{ids[0]}>>"


def firsts(shown):
    page = shown._repr_html_()
    assert set(re.findall('ledger-alert">(.*?)<', page)) <= {"Padding."}
    return sorted(map(int, re.findall(r"&lt;&lt;(\d+)&gt;&gt;", page)))


@pytest.mark.parametrize("is_made", [False, True])
@pytest.mark.parametrize(
    "name", ["get_batch", "generator", "generator function", "reader's method", "variable", "next", "state_dict"]
)
def test_any_source_of_batches_or_a_function_that_makes_it(run, name, is_made):
    get_batch.calls = 0
    with ledger.record(fresh(name), run) as loader:
        batch = list(itertools.islice(loader, 30))[27]
    tokens = batch[0] if isinstance(batch, tuple | list) else batch["tokens"] if isinstance(batch, dict) else batch
    torch.manual_seed(5)
    shown = ledger.show(SOURCES[name] if is_made else SOURCES[name](), run, step=27, tokenizer=as_text)
    assert firsts(shown) == sorted(tokens[:, 0].tolist())


@pytest.mark.parametrize("way", windows.WAYS)
def test_windows_with_a_document_excluded(run, way):
    with ledger.record(windows.plain(way), run, exclude=["doc-3"], **windows.WAYS[way]) as loader:
        batches = [batch["tokens"][:, 0].tolist() for batch in itertools.islice(loader, 12)]
    step = next(step for step, starts in enumerate(batches) if len(set(starts)) < len(starts))
    assert firsts(ledger.show(windows.plain(way), run, step=step, tokenizer=as_text)) == sorted(batches[step])
    starts = [start for batch in batches for start in batch if "doc-5" in windows.documents(start)]
    assert firsts(ledger.show(windows.plain(way), run, samples="doc-5", tokenizer=as_text)) == sorted(starts)


def test_the_report_reads_get_batch(run, tmp_path, command):
    get_batch.calls = 0
    with ledger.record(fresh("get_batch"), run, exclude=["7"]) as loader:
        for step, (tokens, _) in enumerate(itertools.islice(loader, 30)):
            loader.log(loss=[1.0, 50.0 if step == 20 else 1.0, 1.0])
            if step == 20:
                bad = int(tokens[1, 0])
    data = "--data", "tests.language.test_iterables:get_batch", "--tokenizer", f"{__name__}:as_text"
    assert not command("report", run, tmp_path / "report.html", *data).err
    assert f"&lt;&lt;{bad}&gt;&gt;" in (tmp_path / "report.html").read_text()


def test_bytes_shows_other_ids_as_markers(run):
    data = [torch.tensor([*"né".encode(), 256, *b"ok", 50256])]
    with ledger.record(DataLoader(data), run) as loader:
        list(loader)
    assert "né<|256|>ok<|50256|>" in Page(ledger.show(data, run, 0, tokenizer="bytes")._repr_html_()).text


PACKS = [{"__key__": ["a", "b"]}, {"__key__": ["c", "d", "e"]}]


def test_each_key_of_a_pack_has_its_own_value(run, command):
    with ledger.record(DataLoader(PACKS, 2, collate_fn=list), run, key_of="__key__") as loader:
        for _ in loader:
            loader.log(loss=[1.0, 8.0, 4.0, 6.0, 5.0], tokens=[10, 20])
    page = Page(ledger.show(PACKS, run, 0)._repr_html_()).text
    assert re.search(
        r"d \(loss 6\) , e \(loss 5\) , c \(loss 4\) tokens 20.*b \(loss 8\) , a \(loss 1\) tokens 10", page
    )
    lines = command("step", run, 0, "--samples").lines
    assert lines[-5:] == ["0 0 0 a 1 10", "0 0 0 b 8 10", "0 0 1 c 4 20", "0 0 1 d 6 20", "0 0 1 e 5 20"]
    assert command("step", run, 0, "--json").json["batches"][0]["key_metrics"] == {"loss": [[1, 8], [4, 6, 5]]}
