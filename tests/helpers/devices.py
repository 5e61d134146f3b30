"""Where the tests train. A GPU is hidden from them unless `make test-gpu` runs them."""

import os

HAS_GPU = "LEDGER_TEST_GPU" in os.environ
DEVICE = "cuda" if HAS_GPU else "cpu"
RANKS = [1] if HAS_GPU else [1, 2]
"""A framework wants a GPU for each rank."""

if not HAS_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def keep_to_one_gpu():
    """Call it before CUDA starts. A lone `Trainer` would otherwise spread each batch over all of them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
