import numpy as np
import pytest
import torch

from adllie_arch.errors import UserError
from adllie_model.pds import PDS, apply_attack, compress_jpeg


def make_levels(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0))


def attack_image(image, shot=3e-3, read=1e-3, seed=0):
    return apply_attack(image, PDS().attack(image, shot, read, seed))


def compress_image(image):
    return compress_jpeg(image, 80)


@pytest.mark.parametrize("function", [attack_image, compress_image])
def test_unbatched_image_equals_batch_of_one(function):
    image = make_levels(3, 10, 3) / 255
    assert torch.equal(function(image), function(image[None])[0])


@pytest.mark.parametrize("function", [attack_image, compress_image])
@pytest.mark.parametrize(("dtype", "max_value"), [(torch.uint8, 255), (torch.uint16, 65535)])
def test_integer_image_keeps_its_dtype_and_scale(function, dtype, max_value):
    levels = make_levels(2, 3, 8, 8) * (max_value // 255)
    result = function(levels.to(dtype))
    assert result.dtype == dtype
    assert torch.equal(result.float(), (function(levels / max_value) * max_value).round())


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.zeros(8, 8, 3), "must have the shape"),
        (torch.zeros(2, 8, 8, 3), "must have the shape"),
        (torch.zeros(2, 1, 8, 8), "must have the shape"),
        (torch.zeros(8, 8), "must have the shape"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.int64), "got torch.int64"),
        (torch.full((1, 3, 8, 8), 100.0), "divide it by 255"),
        (np.zeros((1, 3, 8, 8)), "must be a tensor"),
    ],
)
def test_ambiguous_image_is_rejected(image, message):
    with pytest.raises(UserError, match=message):
        attack_image(image)


@pytest.mark.parametrize("name", ["shot", "read"])
@pytest.mark.parametrize("value", [-1e-3, float("nan"), float("inf"), torch.tensor([1e-3, -1e-3])])
def test_invalid_noise_is_rejected(name, value):
    with pytest.raises(UserError, match=f"{name} must be finite and at least 0"):
        PDS().attack(torch.zeros(2, 3, 4, 4), **{name: value})


def test_invalid_attack_or_range_is_rejected():
    images = torch.zeros(2, 3, 4, 4)
    attack = PDS().attack(images, seed=0)
    with pytest.raises(UserError, match="shot must be finite"):
        apply_attack(images, attack._replace(noise=-attack.noise))
    with pytest.raises(UserError, match="attack is for 2 images, got 1"):
        apply_attack(images[0], attack)
    with pytest.raises(UserError, match="levels must be at least 1"):
        apply_attack(images, attack, levels=0)
    with pytest.raises(UserError, match="shot cannot be"):
        PDS(shot=(-1e-3, 1e-3))
    with pytest.raises(UserError, match="from 1 to 100"):
        compress_jpeg(images, 0)


def test_attack_without_seed_follows_manual_seed():
    image, runs = make_levels(1, 3, 8, 8) / 255, []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([attack_image(image, seed=None) for _ in range(2)])
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    assert not torch.equal(*runs[0])


def test_attack_with_seed_leaves_global_generator_unchanged():
    state = torch.get_rng_state()
    attack_image(torch.zeros(1, 3, 4, 4))
    assert torch.equal(torch.get_rng_state(), state)
