from ledger.children import start_child


def test_a_process_of_our_own_uses_pyarrow_without_importing_pandas(tmp_path, monkeypatch):
    code = "import sys, pyarrow\ndef main(): print(pyarrow.array([1]).to_numpy(), 'pandas' in sys.modules)"
    (tmp_path / "with_arrow.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with start_child("with_arrow") as child:
        assert child.communicate(timeout=60)[0] == b"[1] False\n"
