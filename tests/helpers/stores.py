"""An object store on loopback, behind a front that logs its requests and can have an outage.

It is moto's S3, unless LEDGER_TEST_STORE is "azure" for Azurite or "gcs" for gcp-storage-emulator. With LEDGER_TEST_S3,
it is the server at that address on loopback, which must know `KEY` and `SECRET`.
"""

import base64
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from ledger.buckets.client import Client
from ledger.buckets.urls import url_in
from ledger.recording.options import OPTIONS

KIND = os.environ.get("LEDGER_TEST_STORE", "s3")
KEY, SECRET = "the-test-key", "a/secret+of/the-tests"
AZURE_ACCOUNT, AZURE_KEY = "tests", base64.b64encode(SECRET.encode()).decode()
QUICK = {"upload_seconds": 0.2, "send_seconds": 0.1, "lease_seconds": 3.0, "linger_seconds": 20.0}
"""Options with which a test need not wait half a minute for a lease."""


def only_on(kind):
    return pytest.mark.skipif(kind != KIND, reason=f"it is particular to {kind}")


def hurry(**options):
    for name, value in (QUICK | options).items():
        setattr(OPTIONS, name, value)


def _environment(endpoint):
    """With all of these, no client looks for a metadata address or a real host."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "STORAGE_EMULATOR_HOST": endpoint,
        "NO_GCE_CHECK": "true",
        "AZURE_STORAGE_SERVICE_ENDPOINT": f"{endpoint}/{AZURE_ACCOUNT}",
        "AZURE_STORAGE_KEY": AZURE_KEY,
        "AZURE_STORAGE_SAS_TOKEN": "",
        "no_proxy": "127.0.0.1",
    }


class Server:
    """Its own requests go past the log, and also work during an outage."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        (self.folder / "log").touch()
        (self.folder / "to refuse").touch()
        command = [sys.executable, "-m", "tests.helpers.store_front", self._folder.name]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], process_group=0
        )
        ports = map(int, self._process.stdout.readline().split())
        self.endpoint, self._back_door = (f"http://127.0.0.1:{port}" for port in ports)
        self.environment = _environment(self.endpoint)
        self._client = cache(self._new_client)

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)  # with Azurite
        self._process.communicate()
        self._folder.cleanup()

    def _new_client(self, bucket):
        client = Client(url_in(bucket))
        with pytest.MonkeyPatch.context() as patch:  # its first call reads the environment
            for name, value in _environment(self._back_door).items():
                patch.setenv(name, value)
            client.get("nothing")
        return client

    def _place(self, url):
        url = url_in(url)
        return self._client(f"{url.scheme}://{url.host}"), url.prefix

    @property
    def s3(self):
        from botocore.session import Session

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return Session().create_client("s3", "us-east-1", endpoint_url=self._back_door, **keys)

    def new_bucket(self):
        name = f"b{uuid.uuid4().hex[:12]}"
        if KIND == "azure":
            from azure.storage.blob import ContainerClient

            key = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
            ContainerClient(f"{self._back_door}/{AZURE_ACCOUNT}", name, key).create_container()
            return f"abfs://{name}@{AZURE_ACCOUNT}.dfs.invalid"
        if KIND == "gcs":
            body, headers = f'{{"name": "{name}"}}'.encode(), {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{self._back_door}/storage/v1/b", body, headers)
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).close()
            return f"gs://{name}"
        self.s3.create_bucket(Bucket=name)
        return f"s3://{name}"

    def past_outages(self, url):
        """The same place, by the store's back door."""
        return f"{url}?endpoint_override={self._back_door}" + f"/{AZURE_ACCOUNT}" * (KIND == "azure")

    def put(self, url, data):
        client, name = self._place(url)
        client.put(name, data)

    def delete(self, url):
        client, name = self._place(url)
        client.delete(name)

    def sizes(self, url):
        client, prefix = self._place(url)
        return {name.removeprefix(f"{prefix}/"): listed.size for name, listed in client.list(prefix, True).items()}

    def names(self, url):
        return sorted(self.sizes(url))

    def download(self, url, folder):
        client, prefix = self._place(url)
        for name in self.names(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            client.download(f"{prefix}/{name}", folder / name)
        return folder

    def upload(self, folder, url):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url

    @contextmanager
    def outage(self, kind="refuses"):
        """It "refuses" each request, or "hangs" until the block ends."""
        (self.folder / kind).touch()
        try:
            yield
        finally:
            (self.folder / kind).unlink()

    @contextmanager
    def refusing(self, text, times):
        """It refuses the next so many requests that have the text in their line of the log."""
        (self.folder / "to refuse").write_text(f"{text}\n" * times)
        try:
            yield
        finally:
            (self.folder / "to refuse").write_text("")

    @contextmanager
    def holding(self, text, arrives=True):
        """The next write that has the text in its line is held until the block ends. Then it `arrives`, whatever has
        become of its sender, or it is lost. The block gets a function that says whether one is held."""
        held, order = self.folder / "held", self.folder / "to hold"
        (draft := self.folder / "draft").write_text(f"{int(arrives)}{text}")
        draft.replace(order)
        try:
            yield held.exists
        finally:
            order.unlink(missing_ok=True)
            held.unlink(missing_ok=True)

    @contextmanager
    def requests(self):
        """Those that are made in the block, as lines: the method, the bytes sent, and what it is about."""
        found, start = [], (self.folder / "log").stat().st_size
        yield found
        found += (self.folder / "log").read_bytes()[start:].decode().splitlines()


def is_write(line):
    return line.startswith(("PUT", "POST"))


def bytes_sent(lines):
    return sum(int(line.split()[1]) for line in lines)
