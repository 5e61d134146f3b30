"""The client for object storage, against a server on loopback."""

import subprocess
import sys
from contextlib import closing, suppress

import pytest
from xxhash import xxh3_64_hexdigest

from ledger.buckets.remote import Bucket
from ledger.buckets.urls import url_in


def stored(bucket):
    """Twice, since the client's process lets go of an error, and all that it holds, only after the next call."""
    return {xxh3_64_hexdigest(bucket.call("get", "file")) for _ in range(2)}


# pyarrow sends 21 MiB in three parts, the last as it closes the stream.
@pytest.mark.parametrize(("megabytes", "failing"), [(1, "PUT"), (21, "partNumber=2"), (21, "partNumber=3")])
def test_a_put_that_fails_leaves_the_object_as_it_was(s3, url, megabytes, failing):
    data = bytes(range(256)) * (megabytes << 12)
    with closing(Bucket(url_in(url))) as bucket:
        bucket.call("put", "file", b"earlier")
        with s3.refusing(failing, times=2), pytest.raises(OSError, match="ServiceUnavailable"):
            bucket.call("put", "file", data)
        assert stored(bucket) == {xxh3_64_hexdigest(b"earlier")}
        with s3.refusing(failing, times=2), pytest.raises(OSError, match="ServiceUnavailable"):
            bucket.call("put", "file", data)
        bucket.call("put", "file", data)
        assert stored(bucket) == {xxh3_64_hexdigest(data)}


def test_a_put_that_fails_stores_nothing_at_the_exit_of_a_process_without_torch(s3, url):
    script = f"""
from ledger.buckets.remote import Bucket
from ledger.buckets.urls import url_in
try:
    Bucket(url_in({url!r})).call("put", "file", bytes(21 << 20))
except OSError:
    print("refused")
"""
    with s3.refusing("partNumber=2", times=2):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, s3.names(url)) == (0, "refused\n", [])


def test_a_prefix_outside_s3_is_taken_letter_for_letter_too(s3, url):
    place = url_in(f"gs://anonymous@bucket/a b%41?scheme=http&endpoint_override={s3.endpoint.removeprefix('http://')}")
    with s3.requests() as made, closing(Bucket(place)) as bucket, suppress(OSError):  # the server knows only S3
        bucket.call("get", "file")
    assert "/a b%41/file" in made[0]
