import gc
import os

# Test processes share the cores. OpenMP's threads would spin for each other, and take many times as long.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

gc.set_threshold(20_000)  # Each full collection walks all of torch and transformers.

# Triton reads it when it is imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
