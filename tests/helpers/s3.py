"""An S3 server on loopback, in a process of its own, which logs its requests and can have an outage.

It is moto, unless LEDGER_TEST_S3 has the address of another server on loopback that knows `KEY` and `SECRET`.
"""

import os
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlsplit
from xml.etree import ElementTree

from ledger.recording.options import OPTIONS

KEY, SECRET = "the-test-key", "a/secret+of/the-tests"
QUICK = {"upload_seconds": 0.2, "send_seconds": 0.1, "lease_seconds": 3.0, "linger_seconds": 20.0}
"""Options with which a test need not wait half a minute for a lease."""


def hurry(**options):
    for name, value in (QUICK | options).items():
        setattr(OPTIONS, name, value)


class Server:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        (self.folder / "log").touch()
        (self.folder / "to refuse").touch()
        command = [sys.executable, "-m", __name__, self._folder.name]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
        )
        self.endpoint = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        # With all of these, no client looks for a metadata address or a real host.
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()

    def request(self, method, url, data=None, query=""):
        """Past the log, and also during an outage."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        address = f"{self.endpoint}/{quote(url.removeprefix('s3://'))}{query}"
        signed = AWSRequest(method, address, {"X-Test": "1", "Content-Type": "application/octet-stream"}, data)
        S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(signed)
        headers = dict(signed.headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(address, data, headers, method=method), timeout=60) as answer:
            return answer.read()

    def new_bucket(self):
        self.request("PUT", url := f"s3://b{uuid.uuid4().hex[:12]}")
        return url

    def names(self, url):
        """Up to a thousand, without the markers of folders."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        listing = ElementTree.fromstring(
            self.request("GET", bucket, query=f"?list-type=2&prefix={quote(prefix + '/', safe='')}")
        )
        keys = (key.text for key in listing.findall("{*}Contents/{*}Key"))
        return [key.removeprefix(f"{prefix}/") for key in keys if not key.endswith("/")]

    def download(self, url, folder):
        for name in self.names(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.request("GET", f"{url}/{name}"))
        return folder

    def upload(self, folder, url):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.request("PUT", f"{url}/{path.relative_to(folder)}", path.read_bytes())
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
    def requests(self):
        """Those that are made in the block, as lines of text."""
        found, start = [], (self.folder / "log").stat().st_size
        yield found
        found += (self.folder / "log").read_text()[start:].splitlines()


def _forward(port, environ, start):
    from http.client import HTTPConnection

    from werkzeug.wrappers import Request

    request, connection = Request(environ), HTTPConnection("127.0.0.1", port, timeout=60)
    headers = {name: value for name, value in request.headers if name not in ("Expect", "Transfer-Encoding")}
    connection.request(request.method, environ["RAW_URI"], request.get_data(), headers)
    with connection.getresponse() as answer:
        start(f"{answer.status} {answer.reason}", [one for one in answer.getheaders() if one[0] != "Transfer-Encoding"])
        return [answer.read()]


def _serve(folder):
    import logging
    import threading
    import time

    from werkzeug.serving import make_server

    if other := os.environ.get("LEDGER_TEST_S3"):
        assert urlsplit(other).hostname == "127.0.0.1"
        store = partial(_forward, urlsplit(other).port)
    else:
        from moto.server import create_backend_app

        store = create_backend_app("s3")

    def refuse(environ, start, status, code):
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    counting = threading.Lock()

    def is_to_be_refused(line):
        with counting:
            texts = (folder / "to refuse").read_text().splitlines(keepends=True)
            if is_named := bool(texts) and texts[0].strip() in line:
                (folder / "to refuse").write_text("".join(texts[1:]))
        return is_named

    def front(environ, start):
        if "HTTP_X_TEST" not in environ:
            line = " ".join(environ[name] for name in ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING"))
            with open(folder / "log", "a") as log:
                print(line, file=log)
            while (folder / "hangs").exists():
                time.sleep(0.02)
            if (folder / "refuses").exists() or is_to_be_refused(line):
                return refuse(environ, start, "503 Service Unavailable", "ServiceUnavailable")
            if f"={KEY}/" not in environ.get("HTTP_AUTHORIZATION", ""):
                return refuse(environ, start, "403 Forbidden", "InvalidAccessKeyId")
        return store(environ, start)

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, front, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
