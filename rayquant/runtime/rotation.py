"""ParoQuant's transform in front of a packed weight."""

import torch
from torch import Tensor, nn

from rayquant.kernels.rotation import Rotation, rotate, rotate_groups


class InputRotation(nn.Module):
    """Holds its floats as bits, so that casting the model leaves them alone."""

    partners: Tensor
    angle_bits: Tensor
    scale_bits: Tensor

    def __init__(self, rotation: Rotation) -> None:
        super().__init__()
        partners, angles = rotation.by_channel()
        self.width = rotation.width
        self.register_buffer("partners", partners.int())
        self.register_buffer("angle_bits", angles.view(torch.int32))
        self.register_buffer("scale_bits", rotation.scales.float().view(torch.int32))

    def forward(self, inputs: Tensor) -> Tensor:
        scales = self.scale_bits.view(torch.float32)
        angles = self.angle_bits.view(torch.float32)
        return rotate_groups(inputs, scales, self.partners, angles, self.width)

    def undone(self, weight: Tensor) -> Tensor:
        """The weight that gives the same outputs from plain inputs."""
        backwards = rotate(weight.float(), None, self.partners.flip(0), -self.angle_bits.view(torch.float32).flip(0))
        return (backwards * self.scale_bits.view(torch.float32)).to(weight.dtype)
