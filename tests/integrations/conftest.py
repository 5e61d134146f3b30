import gc
import sys

import pytest


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """It keeps its settings in its classes. The environment with TensorFlow does not have it."""
    yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def _quick_collections():
    """The Trainer collects garbage at each `train`, and would walk through all that the suite has imported."""
    gc.freeze()
    yield
    gc.unfreeze()
