"""What a job's processes say to rank 0's helper, and how it travels.

Each message has a connection of its own: connect, send, read the answer, close. So a reset costs one try, and the
helper needs no descriptor for each rank. Every message may be sent twice without harm.
"""

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from ledger.format.documents import Count
from ledger.recording.drift import Status

T = TypeVar("T")

# The job's token, and the lengths of the JSON and of the journal bytes that follow.
_HEADER = struct.Struct("<32sII")
_LONGEST = 1 << 28
_NO_LINGER = struct.pack("ii", 1, 0)
_SILENCE_SECONDS = 5.0
SHARED_PREFIX = "ledger-shared-"


class Endpoint(NamedTuple):
    """Where the helper listens. The token keeps out the processes of an earlier job on the same port."""

    host: str
    port: int
    token: str


# Gathering journals.


class Part(NamedTuple):
    """Says where some of a message's bytes belong: at offset `at` of a segment. `final` marks the segment's last."""

    segment: tuple[Count, Count, Count]
    at: Count
    length: Count
    final: bool


class RunAddress(NamedTuple):
    """The run that rank 0 records to, and for how many seconds it has done so."""

    path: str
    run_id: str
    age: float
    url: str | None = None
    """If `path` is a spool."""
    checks_early: bool = False
    """Whether the helper is to look for ranks with the same batches."""


class Report(msgspec.Struct, tag=True):
    """A process's new journal bytes, and where it stands. Rank 0 sends no bytes, since the helper is on its disk."""

    process: Count
    status: Status
    parts: list[Part]
    closed: bool = False
    run: RunAddress | None = None
    """From rank 0, each time, so that a helper which was started anew needs nothing else."""
    wants_all: bool = False


class Standing(NamedTuple):
    """What the helper knows of one process."""

    status: Status
    closed: bool


class Receipt(msgspec.Struct):
    """The answer to a `Report`."""

    held: list[int] | None = None
    """For each part, the bytes of its segment that rank 0's disk has. None if the report was not taken."""
    trouble: str | None = None
    drift: str | None = None
    problems: list[str] = []
    """For rank 0: the damage that sealing has met, and what the job should be warned of."""
    others: dict[int, Standing] = {}
    """For rank 0, if it `wants_all`."""
    slowest: tuple[int, int] | None = None
    """For rank 0: the lowest attempt and steps among the processes that are heard from."""
    upload: tuple[float, float] | None = None
    """For a run in a bucket, by rank 0's clock: the time now, and the time up to which the bucket has all."""
    checks_early: bool = True
    """For rank 0: False once the look for ranks with the same batches is over. Its finding is among the `problems`."""


# Taking decisions together.


class Offer(msgspec.Struct, tag=True):
    """A process's part in a round. The answer is the verdict, or None while there is none."""

    round: Count
    process: Count
    outcome: str


class Collect(msgspec.Struct, tag=True):
    """Rank 0 asks for a round's offers. The answer has None for those that have not come, and "" for the others until
    all have."""

    round: Count


class Announce(msgspec.Struct, tag=True):
    """Rank 0 gives its verdict. The answer is the processes that have fetched it."""

    round: Count
    verdict: str
    each: list[str] = []
    """If there is one for each process, these hold instead."""


class Download(msgspec.Struct, tag=True):
    """A process asks for a part of a file that rank 0 has made for all nodes. The answer is its length, and then it."""

    name: Annotated[str, msgspec.Meta(pattern=f"^{SHARED_PREFIX}[0-9a-f-]+$")]
    at: Count


Message = Report | Offer | Collect | Announce | Download


def call(endpoint: Endpoint, message: msgspec.Struct, answer: type[T], seconds: float, body: bytes = b"") -> T:
    """Raises `OSError` if there is no answer. `seconds` is the longest silence."""
    return exchange(endpoint, message, answer, seconds, body)[0]


def exchange(
    endpoint: Endpoint, message: msgspec.Struct, answer: type[T], seconds: float, body: bytes = b""
) -> tuple[T, memoryview]:
    """The same, with the bytes that follow the answer."""
    with socket.create_connection((endpoint.host, endpoint.port), seconds) as connection:
        # Closing then resets the connection. Otherwise its port would stay taken for a minute.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        send(connection, endpoint.token, message, body)
        return receive(connection, endpoint.token, answer)


class Service:
    """Answers the messages of a `kind`, each on one of a few threads. An answer of bytes follows its length."""

    def __init__(
        self, listener: socket.socket, token: str, kind: Any, answer: Callable[[Any, memoryview], object], threads: int
    ) -> None:
        self._listener, self._token, self._kind, self._answer = listener, token, kind, answer
        self._is_closed = False
        for _ in range(threads):
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while not self._is_closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.01)
                continue
            with connection, suppress(OSError):  # its sender tries again
                connection.settimeout(_SILENCE_SECONDS)
                message, body = receive(connection, self._token, self._kind)
                if self._is_closed:
                    return
                if isinstance(answer := self._answer(message, body), bytes):
                    send(connection, self._token, len(answer), answer)
                else:
                    send(connection, self._token, answer)
                connection.recv(1)  # the sender closes first, which leaves no port taken here

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def send(connection: socket.socket, token: str, message: object, body: bytes = b"") -> None:
    head = msgspec.json.encode(message)
    connection.sendall(b"".join([_HEADER.pack(token.encode(), len(head), len(body)), head, body]))


def receive(connection: socket.socket, token: str, kind: type[T]) -> tuple[T, memoryview]:
    theirs, head, body = _HEADER.unpack(read_exactly(connection, _HEADER.size))
    if theirs != token.encode() or head + body > _LONGEST:
        raise ConnectionError("another program, or another job, is at that port")
    data = read_exactly(connection, head + body)
    try:
        return msgspec.json.decode(data[:head], type=kind), data[head:]
    except msgspec.MsgspecError as error:
        raise ConnectionError(f"a message cannot be read: {error}") from None


def read_exactly(connection: socket.socket, size: int) -> memoryview:
    data, done = memoryview(bytearray(size)), 0
    while done < size:
        if not (count := connection.recv_into(data[done:])):
            raise ConnectionError("the connection was closed")
        done += count
    return data
