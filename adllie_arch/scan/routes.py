"""The orders in which the directions of a scan visit a map."""

import torch
from torch import Tensor


def scan_routes(height: int, width: int, directions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (K, L) pixel that each step reads, and the one that it writes. Every row is a permutation.

    Four directions are rows, columns and their reversals. Six add CWNet's two diagonals.
    """
    pixels = torch.arange(height * width, device=device)
    grid = pixels.view(height, width)
    columns = grid.mT.flatten()
    straight = [pixels, columns, pixels.flip(0), columns.flip(0)]
    if directions == 4:
        route = torch.stack(straight)
        return route, route
    diagonal = (pixels // width + pixels % width).argsort(stable=True)
    mirrored, turned = grid.flip(1).flatten(), grid.flip(0, 1).flatten()
    # CWNet reads its second diagonal off the mirrored map, and puts the result back turned by half a circle.
    shared = [*straight, diagonal]
    return torch.stack([*shared, mirrored[diagonal]]), torch.stack([*shared, turned[diagonal]])
