from tests.conformance.adapters import ray as adapter
from tests.conformance.suite import Conformance


class TestRay(Conformance):
    adapter = adapter
