import os

import pytest

# Read as the libraries are imported. Without them, each would call its maker's servers.
os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# DeepSpeed and Accelerate would take a GPU if there is one, and the ranks use gloo.
os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}

pytest.register_assert_rewrite("tests.ecosystem.harness", "tests.ecosystem.killing", "tests.ecosystem.trainers")
