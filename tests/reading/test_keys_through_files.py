"""Any key survives the way through a file, from a command or a saved list to `exclude=`."""

import io
import json
import pprint
import shutil
import sys
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ledger
from tests.reading.test_by_key import Listed, one_pass
from tests.reading.test_index_files import read

PARTS = [
    *" \t\n\r\0\x1a\x1b\x7f\x85\xa0\u200b\u200c\u2028\u202f\u3000\ufeff\U000e0001é😀,;\"'\\#/[](){}=-.0a",
    *["007", "12", "key", "index", "Total", "json", 'json"a"', "\\n", "\\u0041", "...", "\n# ", "\n```", "sep=;"],
]
KEY = st.text(max_size=4) | st.lists(st.sampled_from(PARTS), max_size=4).map("".join)
KEYS = st.lists(KEY, min_size=1, max_size=8, unique=True)
HARD = [
    *["", " ", "a ", " a", "a\tb", "a\nb", "a\r\nb", "a\n# b\n", "a\\nb", "'\xa0=", "=1", "'=1", "a\u200cb", "\0"],
    *["key", "007", "7", '["a", "b"]', "['a']", 'json"a"', "C:\\new\\table.png", "'😀\x1b", "a, b", "Total"],
]
GOOD = [f"good-sample-{number}" for number in range(80)]
SAVERS = {
    "json": json.dumps,
    "indented json": lambda keys: json.dumps(keys, indent=2, ensure_ascii=False),
    "python": repr,
    "tuple": lambda keys: repr(tuple(keys)),
    "set": lambda keys: repr(set(keys)),
}


def record_with_high_losses(path, bad):
    """The bad samples are spread out, since `worst` compares a loss with those around it."""
    keys = list(GOOD)
    for number, key in enumerate(bad):
        keys.insert(4 * number, key)
    shutil.rmtree(path, ignore_errors=True)
    with ledger.record(DataLoader(Listed(keys), 16, collate_fn=list), path) as loader:
        for batch in loader:
            loader.log(loss=[9.0 if sample["__key__"] in bad else 1.0 for sample in batch])


def left_in_stream(folder, bad, exclude):
    return [sample["__key__"] for sample in one_pass(Listed([*GOOD, *bad]), folder / "stream", exclude=exclude)]


def left_in_dataset(folder, bad, exclude):
    keys = [*GOOD, *bad]
    return [keys[index] for index in one_pass(range(len(keys)), folder / "dataset", keys=keys, exclude=exclude)]


@settings(max_examples=25)
@given(KEYS)
@example(HARD)
def test_what_the_commands_list_is_excluded(tmp_path, command, bad):
    run = tmp_path / "run"
    record_with_high_losses(run, bad)
    printed = command("worst", run, "--top", len(bad), "--list").out
    assert printed.count("\n") == 1 + len(bad)
    assert printed.replace("\n", "").isprintable()
    listed = read(tmp_path, printed)
    assert sorted(listed) == sorted(bad)
    assert left_in_stream(tmp_path, bad, listed) == GOOD
    assert left_in_dataset(tmp_path, bad, listed) == GOOD
    assert sorted(read(tmp_path, command("seen", run, "--list", "seen").out)) == sorted(GOOD + bad)
    command("export", run, tmp_path / "all.csv", "--rows", "samples")
    assert left_in_stream(tmp_path, [*bad, "never-exported"], ledger.read_indices(tmp_path / "all.csv")) == [
        "never-exported"
    ]


@given(KEYS, st.sampled_from(list(SAVERS)))
@example(HARD, "json")
@example(HARD, "python")
@example(["1", "0"], "json")
@example(["a\udcff.png"], "python")
def test_a_saved_list_is_excluded(tmp_path, bad, saver):
    listed = read(tmp_path, SAVERS[saver](bad) + "\n")
    assert sorted(listed) == sorted(bad)
    assert left_in_stream(tmp_path, bad, listed) == GOOD
    assert left_in_dataset(tmp_path, bad, listed) == GOOD


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "UTF8"])
def test_the_list_is_read_whatever_the_encoding_of_the_output(tmp_path, command, monkeypatch, encoding):
    bad = ["é.png", "写真 1.jpg", "😀"]
    record_with_high_losses(tmp_path / "run", bad)
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        command("worst", tmp_path / "run", "--top", 3, "--list")
    assert sorted(read(tmp_path, output.buffer.getvalue())) == bad


def test_only_keys_that_csv_cannot_show_are_written_as_json(tmp_path, command):
    one_pass(Listed(["=1", "C:\\new", 'a "b"', "cats/1.png", "é\n"]), tmp_path)
    expected = ["key", '"\'=1"', '"C:\\new"', '"a ""b"""', "cats/1.png", 'json"é\\n"']
    assert command("seen", tmp_path, "--list", "seen").out.splitlines() == expected


@pytest.mark.parametrize("printed", [str, repr, lambda array: repr(list(array))])
def test_keys_as_numpy_prints_them(tmp_path, printed):
    keys = [f"it's a\tkey, {number} " for number in range(9)] + ["12"]
    assert read(tmp_path, printed(np.array(keys))) == keys


def test_a_printed_list_of_paths(tmp_path):
    assert read(tmp_path, repr([PurePosixPath("a, b/1.png"), PurePosixPath("2")])) == ["a, b/1.png", "2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sample,training\nkey,loss\na.png,1\n", "line 1: it stands above the header on line 2"),
        ("sample,\nkey,note\na.png,blurred\n", "line 1: it stands above the header on line 2"),
        ("sample\nkey\na.png\n", "line 1: it stands above the header on line 2"),
        ("my cat.png\nkey\na.png\n", "line 1: it stands above the header on line 2"),
        ("key,loss\n(text),nats\na.png,1.5\n", "line 2: 'nats' stands above numbers"),
        ('["a",\n "b"', "line 2: this list of keys cannot be read from the end of the file"),
        ('["a"]\n["b"]\n', "line 1: this list of keys cannot be read"),
        ('["a", 3]', "line 1: this list of keys cannot be read from '3]'"),
        ('["C:\\data"]', "line 1: this list of keys cannot be read"),
        ('{"a": 1.5}', "line 1: this list of keys cannot be read"),
        ('[{"key": "a"}]', "line 1: this is a list of lists or objects"),
        ("bad = ['a', 'b']", "line 1: a list of keys begins here"),
        ("Bad keys\n['a', 'b']", "line 2: a list of keys begins here"),
        (str(np.array(["a"] * 2000)), "line 1: the list was printed with a part left out"),
        (pprint.pformat(["long " * 30]), "line 1: strings with no comma between them"),
        (pprint.pformat(["long " * 30, "b"]), "line 1: strings with no comma between them"),
    ],
)
def test_what_would_give_other_keys_is_refused(tmp_path, content, message):
    with pytest.raises(ledger.LedgerError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("keys", [["my cat.png", "name", "b.png"], ["{1F}", "{2E}"]])
def test_plain_lines_that_look_like_a_title_or_a_list_are_keys(tmp_path, keys):
    assert read(tmp_path, "\n".join(keys)) == keys
