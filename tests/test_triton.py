import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

# In a process of its own, because Triton reads TRITON_INTERPRET when a kernel is defined.
COMPARE = """
import sys, torch
from rayquant.kernels.round_block import agrees_with_torch
from rayquant.kernels.round_block_triton import round_block
for columns, rows in [(64, 48), (16, 5), (48, 32), (128, 70)]:
    assert agrees_with_torch(round_block, torch.device(sys.argv[1]), columns, rows), (columns, rows)
assert not agrees_with_torch(lambda w, t, f, *rest: round_block(w, t, 0 * f, *rest), torch.device(sys.argv[1]))
"""


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
def test_the_kernel_equals_the_torch_loop():
    device, variables = ("cuda", {}) if torch.cuda.is_available() else ("cpu", {"TRITON_INTERPRET": "1"})
    assert subprocess.run([sys.executable, "-c", COMPARE, device], env=os.environ | variables).returncode == 0
