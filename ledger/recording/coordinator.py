"""Lets the processes of a job take decisions together, at start-up and when a state is loaded.

They talk through a key-value store that rank 0 serves for the ledger alone, and that outlives
`destroy_process_group()`. The default process group's store only passes on its address. No collective is used, so no
GPU is touched, and a rank that does not come can be named.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from ledger.errors import LedgerError

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_GRACE = 5.0


def _setting(name: str, default: float, highest: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = -1.0
    if not 0 <= value <= highest:
        raise LedgerError(f"{name} must be a number from 0 to {highest:.0f}, not {os.environ[name]!r}.")
    return value


def deadline_seconds() -> float:
    return _setting("LEDGER_TIMEOUT", 300, 1e6)


def polls(seconds: float) -> Iterator[None]:
    """Yield now, and again at growing intervals until the time is up. Unlike a store's wait, Ctrl-C ends it."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield
        if waited >= seconds:
            return
        time.sleep(min(0.001 + waited / 10, 0.1))


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in ranks]
    more = f" and {len(names) - 16} more" if len(names) > 16 else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:16])}{more}"


class Coordinator:
    """This process's connection to the others of the default group. With `alone`, there are none and no store is made.

    Every process must make the same calls of `gather_and_decide`, in the same order. In each, a process sends a value
    (its offer) and gets rank 0's answer (the verdict).
    """

    def __init__(self, alone: bool) -> None:
        self.process, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self.seconds = deadline_seconds()
        self._round = 0
        self._store: Any = None
        self._default_store: Any = None
        if self.size > 1:
            with self._store_errors("start-up"):
                self._default_store = dist.PrefixStore("ledger", _get_default_store())
                self._serve() if self.process == 0 else self._with_deadline("start-up", self._join)

    def _serve(self) -> None:
        """On rank 0: start the store."""
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(self.size)
        listener = _listen(one_node, int(_setting("LEDGER_PORT", 0, 65535)))
        self._address = _LOOPBACK, listener.getsockname()[1]
        self._prefix = uuid.uuid4().hex
        names = [os.environ.get("MASTER_ADDR"), socket.gethostname()]
        self._endpoint = {
            "hosts": [_LOOPBACK] if one_node else list(filter(None, [os.environ.get("LEDGER_ADDR"), *names])),
            "node": socket.gethostname(),
            "port": self._address[1],
            "prefix": self._prefix,
        }
        libuv = torch.__version__ >= "2.9"  # in some older versions, that server takes no socket of ours
        server = dist.TCPStore(
            *self._address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=libuv
        )
        self._store = dist.PrefixStore(self._prefix, server)

    def _send_address(self, processes: Sequence[int]) -> None:
        # An answer repeats its question, because torchrun's store keeps the keys of a job that it restarted.
        for process in processes:
            if self._default_store.check([f"ask/{process}"]):
                question = self._default_store.get(f"ask/{process}").decode()
                self._default_store.set(f"answer/{process}/{question}", msgspec.json.encode(self._endpoint))

    def _join(self) -> None:
        """On the other processes: ask rank 0 for the store's address, and connect to it."""
        question = uuid.uuid4().hex
        self._default_store.set(f"ask/{self.process}", question)
        key = f"answer/{self.process}/{question}"
        if not any(self._default_store.check([key]) for _ in polls(self.seconds)):
            raise self._timeout_error([0], "start-up")
        endpoint = msgspec.json.decode(self._default_store.get(key))
        hosts = [_LOOPBACK] * (endpoint["node"] == socket.gethostname()) + endpoint["hosts"]
        self._address, self._prefix = _reach(hosts, endpoint["port"]), endpoint["prefix"]
        self._store = self.connect(self.seconds + _GRACE)

    def connect(self, seconds: float = 7 * 86400) -> Any:
        """A client for one thread: a call that blocks holds up all others on the same client."""
        with self._store_errors("start-up"):
            client = dist.TCPStore(*self._address, timeout=timedelta(seconds=min(seconds, 60)))
            client.set_timeout(timedelta(seconds=seconds))
        return dist.PrefixStore(self._prefix, client)

    def gather_and_decide(self, occasion: str, offer: Callable[[], Any], decide: Callable[[list[Any]], Any]) -> Any:
        """Every process makes an offer, and rank 0 decides on them. An error anywhere is raised everywhere."""
        if self.size == 1:
            return decide([offer()])
        self._round += 1
        mine, cause = _outcome(offer)
        with self._store_errors(occasion):
            if self.process == 0:
                self._offer(mine)
                verdict, failure = _outcome(lambda: decide(self._collect_offers(occasion)))
                cause = cause or failure
                self._announce(verdict)
            else:
                verdict = self._with_deadline(occasion, lambda: self._offer_and_wait(mine, occasion))
        self._default_store = None
        if "error" in verdict:
            raise LedgerError(verdict["error"]) from cause
        return verdict["value"]

    def _offer(self, outcome: dict[str, Any]) -> None:
        self._store.set(f"offer/{self._round}/{self.process}", msgspec.json.encode(outcome))

    def _collect_offers(self, occasion: str) -> list[Any]:
        keys = [f"offer/{self._round}/{process}" for process in range(self.size)]
        missing = list(range(self.size))
        for _ in polls(self.seconds):
            missing = [process for process in missing if not self._store.check([keys[process]])]
            if not missing:
                break
            if self._default_store is not None:
                self._send_address(missing)
        else:
            raise self._timeout_error(missing, occasion)
        offers = [msgspec.json.decode(value) for value in self._store.multi_get(keys)]
        failed = [process for process, offer in enumerate(offers) if "error" in offer]
        if failed:
            error = offers[failed[0]]["error"]
            same = [process for process in failed if offers[process]["error"] == error]
            raise LedgerError(error if len(same) == self.size else f"On {name_ranks(same)}: {error}")
        return [offer["value"] for offer in offers]

    def _announce(self, verdict: dict[str, Any]) -> None:
        self._store.set(f"verdict/{self._round}", msgspec.json.encode(verdict))
        if "error" in verdict:  # the store ends with this process, so the others must read the error first
            came = [process for process in range(1, self.size) if self._has("offer", process)]
            any(all(self._has("heard", process) for process in came) for _ in polls(_GRACE))
        for process in range(self.size):
            self._store.delete_key(f"offer/{self._round}/{process}")

    def _has(self, what: str, process: int) -> bool:
        return bool(self._store.check([f"{what}/{self._round}/{process}"]))

    def _with_deadline(self, occasion: str, call: Callable[[], T]) -> T:
        """A client waits for good for a store that has stopped, whatever its timeout, so a thread does the waiting."""
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(call())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=run, name="ledger-coordinator", daemon=True).start()
        if not wait([answer], self.seconds + 2 * _GRACE).done:
            raise self._timeout_error([0], occasion)
        return answer.result()

    def _offer_and_wait(self, outcome: dict[str, Any], occasion: str) -> dict[str, Any]:
        self._offer(outcome)
        key = f"verdict/{self._round}"
        if not any(self._store.check([key]) for _ in polls(self.seconds + _GRACE)):
            raise self._timeout_error([0], occasion)
        verdict: dict[str, Any] = msgspec.json.decode(self._store.get(key))
        if "error" in verdict:
            self._store.set(f"heard/{self._round}/{self.process}", "")
        return verdict

    def _timeout_error(self, processes: Sequence[int], occasion: str) -> LedgerError:
        return LedgerError(
            f"{name_ranks(processes).capitalize()} of {self.size} did not come to the ledger's {occasion} "
            f"within {self.seconds:g} s. Every rank must make the same calls of record and load_state_dict; "
            "a loader that one rank uses alone needs local=True. LEDGER_TIMEOUT sets the deadline."
        )

    @contextmanager
    def _store_errors(self, occasion: str) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            cause = str(error).partition("\n")[0]
            raise LedgerError(f"Rank 0 was lost during the ledger's {occasion}: {cause}") from error

    def close(self) -> None:
        self._store = self._default_store = None


def _get_default_store() -> Any:
    if getter := getattr(dist.group.WORLD, "get_group_store", None):
        return getter()
    return dist.distributed_c10d._get_default_store()  # older versions of torch have no public way


def _outcome(action: Callable[[], Any]) -> tuple[dict[str, Any], BaseException | None]:
    try:
        return {"value": action()}, None
    except LedgerError as error:
        return {"error": str(error).encode(errors="backslashreplace").decode()}, error.__cause__
    except Exception as error:
        return {"error": ascii(error)}, error


def _listen(loopback_only: bool, first_port: int) -> socket.socket:
    both = not loopback_only and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    # Each recorded loader has a store, so a job with several takes the ports that follow.
    for port in range(first_port, min(first_port + 16, 65536)) if first_port else [0]:
        with suppress(OSError):
            address = _LOOPBACK if loopback_only else "", port
            listener = socket.create_server(address, family=family, dualstack_ipv6=both, backlog=4096)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
            return listener
    raise LedgerError(f"Rank 0 found no free port from {first_port} on. Set LEDGER_PORT to another.")


def _reach(hosts: Sequence[str], port: int) -> tuple[str, int]:
    # A store's client would retry one address until its timeout, and never try the next.
    for host in dict.fromkeys(hosts):
        with suppress(OSError), socket.create_connection((host, port), timeout=10):
            return host, port
    raise LedgerError(
        f"Cannot reach rank 0's port {port} at {' or '.join(dict.fromkeys(hosts))}. On rank 0, set LEDGER_ADDR "
        "to an address that the other nodes reach, and LEDGER_PORT to a port that the firewall lets through."
    )
