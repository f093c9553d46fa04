"""What a run logs: a step's numbers, and images of the attacks for TensorBoard. Both synchronize with the device."""

import numpy as np
import torch
from torch import Tensor

from adllie_arch.backbone import Backbone, Outputs
from adllie_model.image_io.images import to_array
from adllie_model.losses.defence import brighten_image
from adllie_model.pds import AttackParameters
from adllie_model.training.batch import Batch, split_batch
from adllie_model.training.objective import Objective, augment_pair

_SAMPLE_COUNT = 4


def compute_log_values(log_tensors: Outputs, network: Backbone, distributed: bool) -> dict[str, float]:
    """Return the values by log key. If `distributed`, every rank must call this, and gets the mean over ranks."""
    scalars = {name: value for name, value in log_tensors.items() if name != "estimate"}
    if "estimate" in log_tensors:
        scalars.update(network.summarize_noise(log_tensors["estimate"]))
    values = torch.stack([value.float() for value in scalars.values()])
    if distributed:
        torch.distributed.all_reduce(values)
        values /= torch.distributed.get_world_size()
    return dict(zip(scalars, values.tolist(), strict=True))


def _tile_rows(*rows: Tensor) -> np.ndarray:
    return to_array(torch.cat([torch.cat(list(row), 2) for row in rows], 1))


@torch.no_grad()
def build_attack_previews(objective: Objective, batch: Batch) -> dict[str, np.ndarray]:
    """Return an (H, W, 3) image by tag for each attack that `objective` uses, with one column for each sample."""
    batch = split_batch(batch, -(-len(batch["lq"]) // _SAMPLE_COUNT))[0]
    attacks = AttackParameters.from_batch(batch, objective.physical)
    # Probability 1 shows the attack also on the samples that the step left unchanged.
    image, reference = augment_pair(batch, attacks, float(objective.attack_probability > 0))
    lit_reference = brighten_image(objective.network, reference, reference)
    previews = {}
    if objective.attack_probability or attacks.scene:
        gain = lit_reference.mean((1, 2, 3), keepdim=True) / image.mean((1, 2, 3), keepdim=True).clamp_min(1e-3)
        previews["attacks/input"] = _tile_rows(image, image * gain)
    if objective.metric or objective.consistency:
        previews["attacks/negative"] = _tile_rows(lit_reference, attacks.make_negative(lit_reference))
    return previews
