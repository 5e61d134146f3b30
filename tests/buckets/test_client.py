"""The client for object storage, against a server on loopback."""

import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, quote

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.buckets import client as client_module
from ledger.buckets.client import Client, Unavailable
from ledger.buckets.remote import Remote
from ledger.buckets.urls import url_in
from tests.helpers.fault_jobs import wait_until
from tests.helpers.stores import AZURE_ACCOUNT, AZURE_KEY, is_write, only_on

MB = 1 << 20


def impatient(url):
    return Client(url_in(url), 0)


def test_objects_come_back_as_they_were_put(store, url):
    client = impatient(f"{url}/a b%41#+é")
    for name, data in ("empty", b""), ("folder/digits", b"0123456789"), ("folder/below/deep", b"deep"):
        client.put(name, data)
        assert client.get(name) == data
    assert store.names(url) == [f"a b%41#+é/{name}" for name in ("empty", "folder/below/deep", "folder/digits")]
    assert [client.get("folder/digits", *part) for part in ((2, 3), (8, 5), (10, 1), (3, 0))] == [
        b"234",
        b"89",
        b"",
        b"",
    ]
    assert {name: listed.size for name, listed in client.list("folder").items()} == {"folder/digits": 10}
    assert (list(client.list("")), len(client.list("", recursive=True)), client.list("fold")) == (["empty"], 3, {})
    assert abs(client.list("")["empty"].modified - time.time()) < 120
    for _ in range(2):
        client.delete("empty")
        assert client.get("empty") is None


@pytest.mark.parametrize("megabytes", [0, 21, 70])
def test_a_put_that_is_killed_at_any_request_leaves_the_old_object_or_the_new(store, url, tmp_path, megabytes):
    (path := tmp_path / "new").write_bytes(new := bytes(range(256)) * (megabytes << 12) + b"new")
    client = impatient(url)
    with store.requests() as made:
        client.upload(path, "file")
    assert client.get("file") == new
    # The requests of one put differ in their sizes.
    for method_and_size in {" ".join(line.split()[:2]) + " " for line in made if is_write(line)}:
        client.put("file", b"old")
        sender = Remote("ledger.buckets.client:Client", url_in(url), 0)
        with ThreadPoolExecutor(1) as pool, store.holding(method_and_size, arrives=False) as is_held:
            sending = pool.submit(sender.call, "upload", path, "file")
            wait_until(is_held)
            assert client.get("file") == b"old"
            sender.arguments = ()  # so that no other process takes its place
            sender.process.kill()
            with pytest.raises(OSError, match="TypeError"):
                sending.result()
        sender.close()
        assert client.get("file") == b"old"


@only_on("s3")
def test_no_multipart_upload_stays_open(store, url, monkeypatch):
    def still_open():
        return [upload["Key"] for upload in s3.list_multipart_uploads(Bucket=place.host).get("Uploads", ())]

    place, s3, client, data = url_in(url), store.s3, impatient(url), bytes(range(256)) * (11 << 12)
    with store.requests() as made:
        client.put("file", data)
    assert len(made) == 1
    monkeypatch.setattr("ledger.buckets.s3.SINGLE_PUT_BYTES", 5 * MB)
    monkeypatch.setattr("ledger.buckets.s3.PART_BYTES", 5 * MB)
    for failing in "partNumber=2", "partNumber=3":
        with store.refusing(failing, times=1), pytest.raises(Unavailable):
            client.put("file", data[::-1])
        assert (still_open(), client.get("file") == data) == ([], True)
    with store.refusing("uploadId=", times=2), pytest.raises(Unavailable):  # the abort fails too
        client.put("file", data[::-1])
    assert len(still_open()) == 1
    s3.create_multipart_upload(Bucket=place.host, Key=f"{place.prefix}/the user's own")
    client.put("file", data[::-1])
    assert (still_open(), client.get("file") == data[::-1]) == ([f"{place.prefix}/the user's own"], True)


@only_on("s3")
def test_parts_grow_so_that_any_size_fits(store, url, monkeypatch):
    for name, value in {"SINGLE_PUT_BYTES": MB, "PART_BYTES": MB, "_MOST_PARTS": 2}.items():
        monkeypatch.setattr(f"ledger.buckets.s3.{name}", value)
    with store.requests() as made:
        impatient(url).put("file", data := bytes(range(251)) * 50_001)
    assert (sum("partNumber" in line for line in made), impatient(url).get("file") == data) == (2, True)


@pytest.mark.parametrize("request_", [("list", ""), ("get", "file"), ("put", "file", b""), ("delete", "file")])
def test_a_store_that_is_silent_or_busy_is_unavailable(store, url, request_):
    method, *arguments = request_
    for kind in "hangs", "refuses":
        with store.outage(kind), pytest.raises(Unavailable):
            getattr(Client(url_in(url), 0, silence_seconds=0.3), method)(*arguments)


def test_a_call_waits_out_an_outage(store, url):
    with ThreadPoolExecutor(1) as pool, store.outage():
        putting = pool.submit(Client(url_in(url)).put, "file", b"late")
        assert not wait([putting], 1).done
    assert (putting.result(), impatient(url).get("file")) == (None, b"late")


@only_on("azure")
def test_a_sas_token_works_and_reaches_no_message(store, url, monkeypatch, command, caplog, tmp_path):
    from azure.storage.blob import generate_container_sas

    container, until = url_in(url).host.partition("@")[0], datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(AZURE_ACCOUNT, container, AZURE_KEY, permission="racwdl", expiry=until)
    (signature,) = parse_qs(token)["sig"]
    monkeypatch.setenv("AZURE_STORAGE_KEY", "d3Jvbmc=")
    monkeypatch.setattr(client_module, "PATIENCE_SECONDS", 0)
    caplog.set_level("INFO")
    with ledger.record(DataLoader(range(8), 2), f"{url}?{token}") as loader:
        list(loader)
    said = [command("summary", f"{url}?{token}").out, command("summary", f"{url}?{token}x", status=2).err]
    with store.outage(), pytest.raises(ledger.LedgerError, match="sig=") as refused:
        ledger.open(f"{url}?{token}")
    said += [*traceback.format_exception(refused.value), caplog.text]
    said += [str(path.read_bytes()) for path in store.download(url, tmp_path).rglob("*") if path.is_file()]
    assert not [text for text in said for part in (signature[:20], quote(signature)[:20]) if part in text]
    assert "Request URL" not in caplog.text


@pytest.mark.parametrize(
    ("place", "library", "extra"),
    [("gs://bucket", "google.cloud.storage", "gcs"), ("abfs://a@b.invalid", "azure.core", "azure")],
)
def test_a_missing_library_is_named_with_its_extra(url, monkeypatch, place, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"ledger.buckets.{extra}", raising=False)
    with pytest.raises(ledger.LedgerError, match=rf"pip install '\.\[{extra}\]'"):
        ledger.open(f"{place}/run")
