"""Markers for features that older torch versions do not support."""

import pytest

# Older versions have no fp16 matmul and no fp16 autocast on the CPU.
requires_cpu_fp16 = pytest.mark.needs("torch>=2.3")
FP16 = pytest.param("fp16", marks=requires_cpu_fp16)

requires_cpu_foreach = pytest.mark.needs("torch>=2.3")
requires_meta_device = pytest.mark.needs("torch>=2.3")
