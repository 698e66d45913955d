"""Where the tests of GPU kernels run: on the GPU, or else in Triton's interpreter. Import this before Triton."""

import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU; `make gpu-check` runs it on one")
