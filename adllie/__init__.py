"""Every documented name of the three packages. Each is imported on first use, so `adllie --help` is instant."""

import importlib
from typing import TYPE_CHECKING, Any

import adllie_arch

__version__ = "0.4.0"

if TYPE_CHECKING:
    from adllie.photos.enhance import RestoredPhoto as RestoredPhoto
    from adllie.photos.enhance import enhance as enhance
    from adllie.photos.enhance import restore as restore
    from adllie.video.enhance import enhance_video as enhance_video
    from adllie_arch import *  # noqa: F403
    from adllie_arch.backbone import Backbone as Backbone
    from adllie_arch.backbone import Outputs as Outputs
    from adllie_arch.backbone import Site as Site
    from adllie_arch.cpu.patches import in_patches as in_patches
    from adllie_arch.defence.plus import Plus as Plus
    from adllie_arch.defence.predictor import unit_to_noise as unit_to_noise
    from adllie_arch.errors import UserError as UserError
    from adllie_arch.frame import whole_frame as whole_frame
    from adllie_arch.layers.basic import conv as conv
    from adllie_arch.layers.mixer import ScanMixer as ScanMixer
    from adllie_arch.precision import float32 as float32
    from adllie_arch.scan.op import selective_scan as selective_scan
    from adllie_arch.scan.operands import Operands as Operands
    from adllie_arch.scan.routes import scan_routes as scan_routes
    from adllie_model.image_io.photo import Photo as Photo
    from adllie_model.inference.accelerated import Accelerated as Accelerated
    from adllie_model.losses.amd import AMDLoss as AMDLoss
    from adllie_model.losses.consistency import NoiseConsistencyLoss as NoiseConsistencyLoss
    from adllie_model.losses.defence import DefenceLoss as DefenceLoss
    from adllie_model.pds import PDS as PDS
    from adllie_model.pds import Attack as Attack
    from adllie_model.pds import CameraProfile as CameraProfile
    from adllie_model.pds import apply_attack as apply_attack
    from adllie_model.pds import compress_jpeg as compress_jpeg
    from adllie_model.pds import load_camera_profile as load_camera_profile
    from adllie_model.pds.transform import RandomPDS as RandomPDS
    from adllie_model.training.step import TrainingStep as TrainingStep
else:
    _NAMES_BY_MODULE = {
        "adllie_arch": adllie_arch.__all__,
        "adllie.photos.enhance": ["RestoredPhoto", "enhance", "restore"],
        "adllie.video.enhance": ["enhance_video"],
        "adllie_arch.backbone": ["Backbone", "Outputs", "Site"],
        "adllie_arch.cpu.patches": ["in_patches"],
        "adllie_arch.defence.plus": ["Plus"],
        "adllie_arch.defence.predictor": ["unit_to_noise"],
        "adllie_arch.errors": ["UserError"],
        "adllie_arch.frame": ["whole_frame"],
        "adllie_arch.layers.basic": ["conv"],
        "adllie_arch.layers.mixer": ["ScanMixer"],
        "adllie_arch.precision": ["float32"],
        "adllie_arch.scan.op": ["selective_scan"],
        "adllie_arch.scan.operands": ["Operands"],
        "adllie_arch.scan.routes": ["scan_routes"],
        "adllie_model.image_io.photo": ["Photo"],
        "adllie_model.inference.accelerated": ["Accelerated"],
        "adllie_model.losses.amd": ["AMDLoss"],
        "adllie_model.losses.consistency": ["NoiseConsistencyLoss"],
        "adllie_model.losses.defence": ["DefenceLoss"],
        "adllie_model.pds": ["PDS", "Attack", "CameraProfile", "apply_attack", "compress_jpeg", "load_camera_profile"],
        "adllie_model.pds.transform": ["RandomPDS"],
        "adllie_model.training.step": ["TrainingStep"],
    }
    _MODULES_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
    __all__ = sorted(_MODULES_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'adllie' has no attribute '{name}'")
        globals()[name] = value = getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
