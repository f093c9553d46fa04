"""Connects adllie to an unmodified BasicSR. `patches` lists every change to it, with the reason."""
