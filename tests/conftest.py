import pytest
from hypothesis import HealthCheck, settings

from tests.helpers.crew import Crews
from tests.helpers.launcher import Launcher

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
