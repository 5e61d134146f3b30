"""Moving checkpoints between a disk and a bucket. It runs in a process beside rank 0, which passes it only paths."""

from pathlib import Path

from ledger.buckets.client import Client


class FileClient(Client):
    """A client that also takes local files."""

    def upload(self, path: Path, name: str) -> None:
        self.put(name, path.read_bytes())

    def download(self, name: str, path: Path) -> None:
        if (data := self.get(name)) is None:
            raise FileNotFoundError("it has just been removed")
        path.write_bytes(data)
