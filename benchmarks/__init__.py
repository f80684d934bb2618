"""Benchmarks. One CPU thread stands for one device, so this is set before torch is imported."""

import os

os.environ["OMP_NUM_THREADS"] = "1"
