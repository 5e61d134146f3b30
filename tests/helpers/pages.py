"""HTML pages, as a parser and as a real browser see them."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
needs_browser = pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.ids, self.words = [], [], [], []
        self.feed(html)
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]
        self.ids += [value for name, value in attributes if name == "id"]

    def handle_data(self, data):
        self.words += data.split()


def browse(file, *flags):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    arguments = [BROWSER, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet), *flags]
    arguments += [f"--user-data-dir={file.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    done = subprocess.run([*arguments, "--dump-dom", file.as_uri()], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return Page(done.stdout)
