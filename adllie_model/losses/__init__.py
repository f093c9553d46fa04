"""The paper's two losses, and those that the backbones' official recipes need beyond BasicSR's own."""

from adllie_model.losses.amd import AMDLoss
from adllie_model.losses.consistency import NoiseConsistencyLoss
from adllie_model.losses.contrast import CausalContrastLoss
from adllie_model.losses.reconstruction import (
    AmplitudeLoss,
    ChromaLoss,
    DistillationLoss,
    EdgeLoss,
    FFTLoss,
    PSNRLoss,
    RelativeLoss,
    SSIMLoss,
    VGGLoss,
)
from adllie_model.losses.reference_free import (
    ColourConstancyLoss,
    CurveSmoothnessLoss,
    ExposureControlLoss,
    IlluminationFidelityLoss,
    IlluminationSmoothnessLoss,
    SpatialConsistencyLoss,
)

__all__ = [
    "AMDLoss",
    "AmplitudeLoss",
    "CausalContrastLoss",
    "ChromaLoss",
    "ColourConstancyLoss",
    "CurveSmoothnessLoss",
    "DistillationLoss",
    "EdgeLoss",
    "ExposureControlLoss",
    "FFTLoss",
    "IlluminationFidelityLoss",
    "IlluminationSmoothnessLoss",
    "NoiseConsistencyLoss",
    "PSNRLoss",
    "RelativeLoss",
    "SSIMLoss",
    "SpatialConsistencyLoss",
    "VGGLoss",
]
