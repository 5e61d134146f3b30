"""A file is replaced whole or not at all."""

import pytest

from ledger.format.atomic import atomic_file


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, error):
    def fail():
        with atomic_file(tmp_path / "file") as file:
            file.write(b"new")
            raise error

    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(error):
        fail()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_a_fixed_draft_name_replaces_the_draft_of_a_killed_process(tmp_path):
    (tmp_path / "draft").write_bytes(b"half of a longer file")
    with atomic_file(tmp_path / "file", draft_name="draft") as file:
        file.write(b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"new"}


def test_a_missing_folder_is_not_created(tmp_path):
    with pytest.raises(FileNotFoundError), atomic_file(tmp_path / "missing" / "file"):
        pass
    assert not list(tmp_path.iterdir())
