"""A float output head, which for one token is a fifth of a packed model's time."""

from typing import Any

import torch
from torch import Tensor, nn

_ONEDNN: Any = torch.backends.mkldnn


class FloatHead(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        # Given the last position as a slice, torch's CPU product would first copy the weights.
        flat = inputs.reshape(-1, self.in_features)
        # For one token, torch's own kernel is twice as fast as oneDNN's.
        avoids_onednn = len(flat) == 1 and flat.is_cpu and _ONEDNN.enabled
        try:
            if avoids_onednn:
                _ONEDNN.enabled = False
            return super().forward(flat).reshape(*inputs.shape[:-1], self.out_features)
        finally:
            if avoids_onednn:
                _ONEDNN.enabled = True
