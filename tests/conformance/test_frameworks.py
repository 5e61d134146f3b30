"""Ray and DeepSpeed run the same suite in `tests/ecosystem/`."""

from tests.conformance.adapters import accelerate, fabric, keras, lightning, transformers
from tests.conformance.suite import Conformance


class TestTrainer(Conformance):
    adapter = transformers


class TestAccelerate(Conformance):
    adapter = accelerate


class TestLightning(Conformance):
    adapter = lightning


class TestFabric(Conformance):
    adapter = fabric


class TestKeras(Conformance):
    adapter = keras
