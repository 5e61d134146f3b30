import gc
import json
import socket
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from ledger.cli import main
from ledger.plans import default_seeds
from ledger.recording.options import OPTIONS
from tests.helpers import devices  # noqa: F401 (it hides a GPU)
from tests.helpers.crew import Crews
from tests.helpers.launcher import Launcher
from tests.helpers.stores import QUICK, Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# As under torchrun. Torch's threads spin as they wait, which makes tests that share the cores up to three times slower.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_other_loaders():
    """A loader that an earlier test left open would change this test's seeds until it is collected."""
    default_seeds._in_use.clear()


@pytest.fixture
def run(tmp_path):
    """The path of a run that does not exist yet."""
    return tmp_path / "run"


@pytest.fixture(scope="session")
def crews():
    crews = Crews()
    yield crews
    crews.close()


@pytest.fixture(scope="session")
def launch():
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture
def watch(launch):
    from tests.helpers.watched_jobs import Watch

    return Watch(launch)


@pytest.fixture(scope="session")
def store():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def url(store, tmp_path, monkeypatch):
    """That of a run that does not exist yet, in a bucket of its own. This process is set up to reach it."""
    for name, value in (store.environment | {"LEDGER_SPOOL": str(tmp_path / "spool")}).items():
        monkeypatch.setenv(name, value)
    for name, value in QUICK.items():
        monkeypatch.setattr(OPTIONS, name, value)
    return f"{store.new_bucket()}/runs/one"


@pytest.fixture
def command(capsys):
    """Runs `ledger ...` in this process."""

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == status, err
        answer = json.loads(out, parse_constant=pytest.fail) if "--json" in arguments and out else None
        return SimpleNamespace(
            out=out, err=err, json=answer, lines=[" ".join(line.split()) for line in out.splitlines()]
        )

    return call


def pytest_collection_finish():
    """The frameworks that the tests import hold millions of objects, which each garbage collection would go through."""
    gc.freeze()


@pytest.fixture
def port():
    """Bound and not listening: torchrun can take it, and the system gives it to nobody else in the meantime."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
