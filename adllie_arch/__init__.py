"""The networks, plain and Plus. Requires PyTorch, and never imports BasicSR.

Each name is imported on first use, so that `adllie_arch.errors` loads no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adllie_arch.defence.defend import Defended, defend
    from adllie_arch.loading import load_network
    from adllie_arch.networks import NETWORKS
    from adllie_arch.networks.cwnet import CWNet, CWNetPlus
    from adllie_arch.networks.darkir import DarkIR, DarkIRPlus
    from adllie_arch.networks.dmfourllie import DMFourLLIE, DMFourLLIEPlus
    from adllie_arch.networks.fdn import FDN, FDNPlus
    from adllie_arch.networks.fourllie import FourLLIE, FourLLIEPlus
    from adllie_arch.networks.lednet import LEDNet, LEDNetPlus
    from adllie_arch.networks.night_unet import NightUNet, NightUNetPlus
    from adllie_arch.networks.restormer import Restormer, RestormerPlus
    from adllie_arch.networks.retinexformer import RetinexFormer, RetinexFormerPlus
    from adllie_arch.networks.retinexmamba import RetinexMamba, RetinexMambaPlus
    from adllie_arch.networks.sci import SCI, SCIPlus
    from adllie_arch.networks.snraware import SNRAware, SNRAwarePlus
    from adllie_arch.networks.wavemamba import WaveMamba, WaveMambaPlus
    from adllie_arch.networks.zerodce import ZeroDCE, ZeroDCEPlus
    from adllie_arch.registry import build_network, register_network

__all__ = [
    "FDN",
    "NETWORKS",
    "SCI",
    "CWNet",
    "CWNetPlus",
    "DMFourLLIE",
    "DMFourLLIEPlus",
    "DarkIR",
    "DarkIRPlus",
    "Defended",
    "FDNPlus",
    "FourLLIE",
    "FourLLIEPlus",
    "LEDNet",
    "LEDNetPlus",
    "NightUNet",
    "NightUNetPlus",
    "Restormer",
    "RestormerPlus",
    "RetinexFormer",
    "RetinexFormerPlus",
    "RetinexMamba",
    "RetinexMambaPlus",
    "SCIPlus",
    "SNRAware",
    "SNRAwarePlus",
    "WaveMamba",
    "WaveMambaPlus",
    "ZeroDCE",
    "ZeroDCEPlus",
    "build_network",
    "defend",
    "load_network",
    "register_network",
]
_MODULES_BY_NAME = {
    "Defended": "defence.defend",
    "NETWORKS": "networks",
    "build_network": "registry",
    "defend": "defence.defend",
    "load_network": "loading",
    "register_network": "registry",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'adllie_arch' has no attribute '{name}'")
    module = importlib.import_module(f"adllie_arch.{_MODULES_BY_NAME.get(name, 'networks')}")
    return getattr(module, name) if name in _MODULES_BY_NAME else module.NETWORKS[name]
