"""Physics-based degradation synthesis (Eq. 1-3): sensor noise, added where a camera would add it."""

from adllie_model.pds.cameras import CameraProfile, load_camera_profile
from adllie_model.pds.jpeg import compress_jpeg
from adllie_model.pds.output_stage import OutputStage
from adllie_model.pds.pipeline import Attack, apply_attack
from adllie_model.pds.sampling import PDS, AttackParameters
from adllie_model.pds.scene import Scene

__all__ = [
    "PDS",
    "Attack",
    "AttackParameters",
    "CameraProfile",
    "OutputStage",
    "Scene",
    "apply_attack",
    "compress_jpeg",
    "load_camera_profile",
]
