"""Blocks that several networks share. Tensors are (B, C, H, W), and fastest when stored channels-last."""
