"""DeepSpeed, set up to run on CPUs without compiling anything. Import `deepspeed` from here."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed

# With its shared-memory op marked as unavailable, it leaves the collectives to gloo.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
