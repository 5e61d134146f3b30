"""Paths that nothing can use, each with words that its refusal must have."""

import pytest

BAD_PATHS = [
    pytest.param("~no-such-user/a.csv", "a user that this machine does not know. Correct", id="unknown user"),
    pytest.param("n" * 300 + ".csv", "too long for the file system", id="long name"),
    pytest.param("new/" + "n" * 300 + ".csv", "too long for the file system", id="long name in a new folder"),
    pytest.param("folder/" * 700 + "a.csv", "too long for the file system", id="long path"),
]
