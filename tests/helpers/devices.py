"""Where the tests train. A GPU is hidden from them unless `make test-gpu` runs them."""

import os

HAS_GPU = "LEDGER_TEST_GPU" in os.environ
DEVICE = "cuda" if HAS_GPU else "cpu"
RANKS = [1] if HAS_GPU else [1, 2]
"""A framework wants a GPU for each rank."""

if not HAS_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
