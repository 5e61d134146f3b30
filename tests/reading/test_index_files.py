"""Files of indices or keys, as people save them."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ledger


def read(folder, content):
    path = folder / "samples.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ledger.read_indices(path)


@pytest.mark.parametrize(
    "content",
    [
        "12\n7\n1234\n",
        "12\r\n7\r\n1234",
        "12\r7\r1234\r",
        "\ufeffindex\r\n\r\n12\r\n 7 \r\n1234\r\n\r\n",
        "bad samples\n12\n7\n1234\n",
        "12,7,1234",
        "12, 7,\n1234,\n",
        "12;7;1234",
        "12\t7\t1234",
        "12 7 1234",
        "# from the spikes\n12\n7\n1234\n",
        "[12, 7, 1234]\n",
        "```json\n[12, 7, 1234]\n```\n",
        "// from the spikes\n[12, 7, 1234]\n",
        "[\n  12,\n  7,\n  1234\n]",
        "tensor([  12,    7, 1234])",
        "[  12    7 1234]",
        '"12"\n"7"\n"1234"\n',
        "12.0\n7.0\n1234.0\n",
        ",Index\n0,12\n1,7\n2,1234\n",
        "step,index,key\n3,12,a.png\n4,7,b.png\n5,1234,c.png\n",
        "Samples to drop;\n;\nindex;loss\n12;0,5\n7;1,5\n1234;2,5\n",
    ],
)
def test_indices(tmp_path, content):
    assert read(tmp_path, content) == [12, 7, 1234]


def test_what_numpy_saves(tmp_path):
    np.savetxt(tmp_path / "saved.txt", [0, 7, 123456789012], header="index")
    assert ledger.read_indices(str(tmp_path / "saved.txt")) == [0, 7, 123456789012]


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("cat/1.png\r\n\r\ndog/é 2.png\r\n", ["cat/1.png", "dog/é 2.png"]),
        ("\ufeffpath\ncat/1.png\n", ["cat/1.png"]),
        ('a.png, "b, c.png"', ["a.png", "b, c.png"]),
        ("['a.png', 'b.png']", ["a.png", "b.png"]),
        ("# blurred\n['a.png', 'b.png']", ["a.png", "b.png"]),
        ("#1.png\n//server/2.png\n", ["#1.png", "//server/2.png"]),
        ("key,loss\ntotal,1\nb,2\n", ["total", "b"]),
        ("key\n007\n12\n", ["007", "12"]),
        ("loss,key\n0.5,'=A1\n", ["=A1"]),
        ("", []),
        ("index\n", []),
    ],
)
def test_keys_and_empty_files(tmp_path, content, keys):
    assert read(tmp_path, content) == keys


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("index\r\n1\r\n\r\n2x\r\n", "line 4: '2x' is not an index"),
        ("1o\n2\n3\n", "line 1: '1o' is not an index"),
        ("1\n-2\n", "line 2: '-2' is not an index"),
        ("1\n2.5\n", "line 2: '2.5' is not an index"),
        ("1\n" + "9" * 5000, "line 2: '999"),
        ("5\n1.23457E+11\n", "line 2: '1.23457E.11' is not an index"),
        ("5\n1,234\n", "line 2: '1,234' may be one index or several"),
        ("1,007", "line 1: '1,007' may be one index or several"),
        ("5\n1.000\n", "line 2: '1.000' may have a decimal point"),
        ("0,12\n1,7\n", "line 1: this table does not say which column"),
        ("step,sample\n3,12\n", "line 1: no column is named index or key"),
        ("step,index\n3,12\n4\n", "line 3: it does not fit the header"),
        ("key,loss\na.png,1\nb.png,2\nTotal,3\n", "line 4: 'Total' looks like a row of totals"),
        ("# worst\n[1,\n x]", "line 3: 'x' is not an index"),
        ('1\n"2\n3\n', "line 2: .*quotes"),
        ("a\nb\né".encode("latin-1"), "line 3: this is not UTF-8"),
        ("1\n2\n".encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_the_wrong_line_is_named(tmp_path, content, message):
    with pytest.raises(ledger.LedgerError, match=f"samples.txt, {message}"):
        read(tmp_path, content)


def test_a_path_that_is_no_file(tmp_path):
    for path in tmp_path, tmp_path / "absent.txt":
        with pytest.raises(ledger.LedgerError, match=f"Cannot read {path}"):
            ledger.read_indices(path)


def test_a_huge_or_endless_file_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**26 + 1)
    # The finite one first: without a limit, the other takes all memory.
    for path in tmp_path / "huge", "/dev/zero":
        with pytest.raises(ledger.LedgerError, match=f"{path} holds more than 64 MiB.*as an array"):
            ledger.read_indices(path)


def test_a_pipe_is_read():
    out, into = os.pipe()
    with open(out), open(into, "w") as writer:
        writer.write("12\n7\n")
        writer.close()
        assert ledger.read_indices(f"/dev/fd/{out}") == [12, 7]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*"01.,;\t\n\r \"'[]#e-a²", "000", "index", "key"])).map("".join))
def test_any_text_gives_a_list_of_one_kind_or_an_error(tmp_path_factory, content):
    try:
        kinds = {type(value) for value in read(tmp_path_factory.getbasetemp(), content)}
    except ledger.LedgerError:
        return
    assert kinds == {str} or all(issubclass(kind, int) for kind in kinds)


@pytest.mark.parametrize(
    "content",
    [
        "array([12, 7], dtype=int32)",
        "tensor([12,  7], device='cuda:0', dtype=torch.int32)\n",
        "[np.int64(12), np.int64(7)]",
        "[tensor(12), tensor(7)]",
        "{12, 7}",
        ",index\n0,12\n1,7\n",
    ],
)
def test_lists_as_libraries_print_them(tmp_path, content):
    (tmp_path / "list").write_text(content)
    assert ledger.read_indices(tmp_path / "list") == [12, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (",0\n0,17\n1,23\n", "which column"),
        (",0,1\n0,17,2\n1,23,5\n", "which column"),
        ("17 2\n23 5\n", "which column"),
        ("[  0   1 ... 998 999]", "left out"),
        ("[[1, 2], [3, 4]]", "list of lists"),
    ],
)
def test_what_would_give_other_indices_is_refused(tmp_path, content, message):
    (tmp_path / "list").write_text(content)
    with pytest.raises(ledger.LedgerError, match=f"line 1: .*{message}"):
        ledger.read_indices(tmp_path / "list")


@pytest.mark.parametrize("first", ["x12", "l2", "O12", "cats/1.png", "NaN", "inf", "None"])
def test_a_mistyped_first_line_is_not_taken_for_a_heading(tmp_path, first):
    (tmp_path / "bad.txt").write_text(f"{first}\n13\n14\n")
    with pytest.raises(ledger.LedgerError, match=r"line 1: .* is not an index"):
        ledger.read_indices(tmp_path / "bad.txt")


@pytest.mark.parametrize("first", ["worst10", "about 17"])
def test_a_heading_with_a_number_in_it_is_mentioned(tmp_path, first):
    (tmp_path / "bad.txt").write_text(f"{first}\n13\n14\n")
    with pytest.warns(ledger.LedgerWarning, match=f"'{first}', is taken for a heading"):
        assert ledger.read_indices(tmp_path / "bad.txt") == [13, 14]
