"""FDN (Tu et al., IEEE TIP 2025): LPNet predicts an exposure, MAR makes guides from it, and FDformer restores."""

from adllie_arch.networks.fdn.network import FDN, FDNPlus

__all__ = ["FDN", "FDNPlus"]
