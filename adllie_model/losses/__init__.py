"""The paper's two losses, and those that the backbones' official recipes need beyond BasicSR's own."""

from adllie_model.losses.amd import AMDLoss
from adllie_model.losses.consistency import NoiseConsistencyLoss
from adllie_model.losses.contrast import CausalContrastLoss
from adllie_model.losses.reconstruction import (
    AmplitudeLoss,
    ChromaLoss,
    DistillationLoss,
    FFTLoss,
    PSNRLoss,
    RelativeLoss,
    SSIMLoss,
    VGGLoss,
)

__all__ = [
    "AMDLoss",
    "AmplitudeLoss",
    "CausalContrastLoss",
    "ChromaLoss",
    "DistillationLoss",
    "FFTLoss",
    "NoiseConsistencyLoss",
    "PSNRLoss",
    "RelativeLoss",
    "SSIMLoss",
    "VGGLoss",
]
