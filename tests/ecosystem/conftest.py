import sys

import pytest

from tests.helpers.ranks import FORKS

SLOW_TO_IMPORT = [
    # These two set variables before their imports, so they come first.
    "tests.ecosystem.cpu_deepspeed",
    "tests.ecosystem.ray_worker",
    "timm.data",
    "albumentations",
    "monai",
    "torch_geometric",
    "pytorch_metric_learning.samplers",
    "mmengine.dataset",
    "litdata",
    "streaming",
    "lightning.pytorch",
    "accelerate",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "sentence_transformers",
]


@pytest.fixture(scope="session", autouse=True)
def _preload():
    """Each library takes seconds to import, so the ranks are forked with those that the chosen tests use."""
    FORKS.set_forkserver_preload(["ledger.checking", "pytest", *filter(sys.modules.__contains__, SLOW_TO_IMPORT)])
