"""Compares Shardline with DeepSpeed, FSDP2 and DDP.

Start with `cases.py`, then `driver.py` or `gpu/`.
"""

import os

# Workers are forked, so imports must not initialize CUDA to see whether there is a GPU.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
