"""One module per backbone. The published ones have upstream's state-dict keys."""

from adllie_arch.backbone import Backbone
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

NETWORKS: dict[str, type[Backbone]] = {
    network.__name__: network
    for pair in (
        (FourLLIE, FourLLIEPlus),
        (DMFourLLIE, DMFourLLIEPlus),
        (FDN, FDNPlus),
        (RetinexFormer, RetinexFormerPlus),
        (Restormer, RestormerPlus),
        (LEDNet, LEDNetPlus),
        (RetinexMamba, RetinexMambaPlus),
        (WaveMamba, WaveMambaPlus),
        (CWNet, CWNetPlus),
        (DarkIR, DarkIRPlus),
        (SCI, SCIPlus),
        (SNRAware, SNRAwarePlus),
        (ZeroDCE, ZeroDCEPlus),
        (NightUNet, NightUNetPlus),
    )
    for network in pair
}
