"""The process behind `stores.Server`: a store, and a front that makes trouble as the files in a folder say."""

import io
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote, urlsplit

from werkzeug.serving import make_server
from werkzeug.wrappers import Request

KIND = os.environ.get("LEDGER_TEST_STORE", "s3")
_OWN_HEADERS = "transfer-encoding", "date", "connection", "keep-alive"


def forward(port, turn, environ, start):
    request, connection = Request(environ), HTTPConnection("127.0.0.1", port, timeout=60)
    headers = {name: value for name, value in request.headers if name not in ("Expect", "Transfer-Encoding")}
    with turn:
        connection.request(request.method, environ["RAW_URI"], request.get_data(), headers)
        with connection.getresponse() as answer:
            kept = [header for header in answer.getheaders() if header[0].lower() not in _OWN_HEADERS]
            start(f"{answer.status} {answer.reason}", kept)
            return [answer.read()]


def start_azurite(folder, cleanup):
    from tests.helpers.stores import AZURE_ACCOUNT, AZURE_KEY

    command = [os.environ["LEDGER_TEST_AZURITE"], "--blobHost", "127.0.0.1", "--blobPort", "0", "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder, env=environment, text=True)
    cleanup.callback(process.kill)
    port = next(found[1] for line in process.stdout if (found := re.search(r"listens on http://[\d.]+:(\d+)", line)))
    return partial(forward, int(port), nullcontext())


def start_gcs(folder):
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    create_server("127.0.0.1", port, in_memory=True, data_dir=str(folder)).start()
    return partial(forward, port, threading.Lock())  # it takes one request at a time


def start_s3():
    if other := os.environ.get("LEDGER_TEST_S3"):
        assert urlsplit(other).hostname == "127.0.0.1"
        return partial(forward, urlsplit(other).port, nullcontext())
    from moto.server import create_backend_app

    moto, turn = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ, start):  # moto fails if an object is replaced or removed while it is being read
        with turn:
            return list(moto(environ, start))

    return one_at_a_time


class Front:
    def __init__(self, folder, store):
        self._folder, self._store, self._choosing = folder, store, threading.Lock()

    def __call__(self, environ, start):
        folder, body = self._folder, Request(environ).get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        name = re.search(rb'\{"name": "([^"]*)"', body[:2000]) if KIND == "gcs" else None  # its path has none
        about = f"{unquote(environ['RAW_URI'])} {name[1].decode() if name else ''}"
        line = f"{environ['REQUEST_METHOD']} {len(body)} {about}"
        with open(folder / "log", "a") as log:
            log.write(f"{line}\n")
        while (folder / "hangs").exists():
            time.sleep(0.02)
        if (folder / "refuses").exists() or self._is_to_be_refused(line) or not self._arrives(line):
            return self._refuse(start, "503 Service Unavailable", "ServiceUnavailable", environ["RAW_URI"])
        if KIND == "s3" and "=the-test-key/" not in environ.get("HTTP_AUTHORIZATION", ""):
            return self._refuse(start, "403 Forbidden", "InvalidAccessKeyId", "")
        return self._store(environ, start)

    def _is_to_be_refused(self, line):
        with self._choosing:
            texts = (self._folder / "to refuse").read_text().splitlines(keepends=True)
            if is_named := bool(texts) and texts[0].strip() in line:
                (self._folder / "to refuse").write_text("".join(texts[1:]))
        return is_named

    def _arrives(self, line):
        order, held = "", self._folder / "held"
        with self._choosing, suppress(FileNotFoundError):
            if line.startswith(("PUT", "POST")) and (text := (self._folder / "to hold").read_text())[1:] in line:
                (self._folder / "to hold").replace(held)
                order = text
        while order and held.exists():
            time.sleep(0.01)
        return not order.startswith("0")

    @staticmethod
    def _refuse(start, status, code, asked):
        """Like a proxy, it repeats what was asked."""
        start(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code} {asked.replace('&', '&amp;')}</Message></Error>".encode()]


def main(folder):
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    with ExitStack() as cleanup:
        store = (
            start_azurite(folder, cleanup) if KIND == "azure" else start_gcs(folder) if KIND == "gcs" else start_s3()
        )
        servers = [make_server("127.0.0.1", 0, app, threaded=True) for app in (Front(folder, store), store)]
        for server in servers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        print(*(server.port for server in servers), flush=True)
        sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
