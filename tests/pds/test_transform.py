"""RandomPDS."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from adllie import RandomPDS
from adllie_arch.errors import UserError

GREY = torch.full((3, 16, 20), 100, dtype=torch.uint8)
STRONG_ATTACK = {"p": 1, "shot": 1e-2, "read": 1e-3}


def attack_with_seed(*inputs, seed=1, **options):
    torch.manual_seed(seed)
    return RandomPDS(**STRONG_ATTACK | options)(*inputs)


def test_noise_follows_torch_seed():
    first = attack_with_seed(GREY)
    assert not torch.equal(RandomPDS(**STRONG_ATTACK)(GREY), first)
    assert not torch.equal(attack_with_seed(GREY, seed=2), first)
    assert torch.equal(attack_with_seed(GREY), first)


def test_loader_workers_and_epochs_get_different_reproducible_noise():
    transform = pickle.loads(pickle.dumps(RandomPDS(**STRONG_ATTACK)))  # as for a spawned worker
    loader = DataLoader([GREY] * 4, batch_size=None, num_workers=2, collate_fn=transform)
    torch.manual_seed(0)
    images = torch.stack([*loader, *loader])
    assert len(images.unique(dim=0)) == 8
    torch.manual_seed(0)
    assert torch.equal(torch.stack([*loader]), images[:4])


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float16, torch.float32, torch.float64])
def test_dtypes_get_the_same_attack(dtype):
    result = attack_with_seed((GREY.double() / 255 if dtype.is_floating_point else GREY.int() * 257).to(dtype))
    assert result.dtype == dtype
    levels = result.float() * (255 if dtype.is_floating_point else 1 / 257)
    torch.testing.assert_close(levels, attack_with_seed(GREY).float(), rtol=0, atol=0.7)


def test_pil_image_and_tv_tensor_keep_their_type():
    expected = attack_with_seed(GREY)
    picture, image = attack_with_seed(v2.functional.to_pil_image(GREY)), attack_with_seed(tv_tensors.Image(GREY))
    assert isinstance(picture, Image.Image) and type(image) is tv_tensors.Image
    assert torch.equal(v2.functional.pil_to_tensor(picture), expected)
    assert torch.equal(image, expected)
    assert (GREY == 100).all()


def test_batch_images_are_attacked_independently_with_probability_p():
    results = attack_with_seed(GREY.expand(2, 100, -1, -1, -1), p=0.3)
    assert results.shape == (2, 100, *GREY.shape)
    attacked = results[(results != GREY).flatten(2).any(2)]
    assert len(attacked) == pytest.approx(60, abs=18)
    assert len(attacked.unique(dim=0)) == len(attacked)


def test_noise_variance_is_proportional_to_shot():
    image = torch.full((3, 64, 64), 0.5)
    zero, weak, strong = (attack_with_seed(image, shot=shot, read=0) - image for shot in (0, 1e-5, 4e-5))
    assert zero.abs().max() < 1e-6
    assert strong.var() / weak.var() == pytest.approx(4, rel=0.01)


def test_video_frames_share_strength_but_not_noise():
    clips = tv_tensors.Video(torch.full((6, 3, 3, 48, 48), 0.5))
    results = attack_with_seed(clips, shot=(1e-6, 1e-2), read=0)
    deviations = results.std((2, 3, 4))
    assert type(results) is tv_tensors.Video
    assert (deviations.amax(1) / deviations.amin(1)).max() < 1.2 < deviations[:, 0].max() / deviations[:, 0].min()
    assert not torch.equal(results[0, 0], results[0, 1])


def test_only_the_input_of_a_sample_is_attacked():
    image, mask, label = tv_tensors.Image(GREY), tv_tensors.Mask(GREY), torch.tensor(3)

    def list_changes(results):
        return [not torch.equal(result, GREY) for result in results]

    assert list_changes(attack_with_seed(mask, image, image)) == [False, True, False]
    assert list_changes(attack_with_seed(GREY, image)) == [True, False]
    assert list_changes(attack_with_seed(image, image, key=1)) == [False, True]
    assert list_changes(attack_with_seed({"gt": image, "lq": image}, key="lq").values()) == [False, True]
    assert attack_with_seed(label, GREY)[0] is label


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        (GREY, {"p": 2}, "p cannot be 2"),
        (GREY, {"shot": (1e-2, 1e-3)}, "shot cannot be.*smaller bound first"),
        (GREY, {"read": -1}, "read cannot be -1"),
        (GREY, {"cameras": "Sony"}, "no camera 'Sony'"),
        (GREY.float(), {"p": 0}, "divide it by 255"),
        (GREY.long(), {"p": 0}, "got torch.int64"),
        (GREY[:1], {"p": 0}, "must have the shape"),
        (Image.new("L", (4, 4)), {}, "mode RGB, got L"),
        (np.zeros((4, 4, 3)), {}, "got ndarray"),
        ({"gt": GREY, "lq": GREY}, {}, "pass the input's name as key"),
        ({"gt": GREY}, {"key": "lq"}, r"keys are \['gt'\]"),
    ],
)
def test_invalid_argument_is_reported(sample, options, message):
    with pytest.raises(UserError, match=message):
        attack_with_seed(sample, **options)
