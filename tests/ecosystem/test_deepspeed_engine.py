from tests.conformance.adapters import deepspeed as adapter
from tests.conformance.suite import Conformance


class TestDeepSpeed(Conformance):
    adapter = adapter
    needs_process_group = True
