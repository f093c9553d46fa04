import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from adllie_arch import RetinexFormerPlus
from adllie_arch.cpu import patches
from adllie_arch.cpu.dispatch import disable_patching_if_hooked, is_patching_enabled, mark_internal_hook
from adllie_arch.cpu.patches import in_patches


@pytest.fixture(autouse=True, scope="module")
def small_patches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "PATCH_ELEMENTS", 64)
        patch.setattr(patches, "_SIDE_PER_HALO", 2)
        patch.setattr(patches, "_MIN_PATCH_SIDE", 1)
        yield


@given(st.integers(1, 20), st.integers(1, 20))
@torch.no_grad()
def test_patches_match_full_computation_at_every_scale(rows, columns):
    weight = torch.randn(2, 2, 3, 3)
    fine, coarse = torch.randn(2, 2, 2 * rows, 2 * columns), torch.randn(2, 2, rows, columns)

    def resample(fine, coarse):
        down = F.conv2d(F.conv2d(fine, weight, padding=1), weight, stride=2, padding=1) + coarse
        return down, F.interpolate(down, scale_factor=4)

    torch.testing.assert_close(in_patches(resample, fine, coarse, halo=2, multiple=2), resample(fine, coarse))


def test_patching_requires_no_grad():
    image, sizes = torch.rand(1, 1, 16, 24), []

    def record_size(patch):
        sizes.append(tuple(patch.shape[2:]))
        return patch

    in_patches(record_size, image)
    with torch.no_grad():
        in_patches(record_size, image)
    assert sizes == [(16, 24)] + [(8, 8)] * 6


@torch.no_grad()
@pytest.mark.parametrize(
    "register",
    [
        torch.nn.Module.register_forward_hook,
        torch.nn.Module.register_forward_pre_hook,
        lambda _, hook: torch.nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: torch.nn.modules.module.register_module_forward_pre_hook(hook),
    ],
    ids=["hook", "pre_hook", "global_hook", "global_pre_hook"],
)
def test_user_hook_disables_patching_and_plus_hooks_do_not(register):
    network, image, sizes = RetinexFormerPlus(n_feat=4, num_blocks=[1, 1, 1]), torch.rand(1, 3, 16, 24), []
    layer = network.get_submodule("body.0.estimator.conv2")
    layer.register_forward_hook(mark_internal_hook(lambda _, inputs, output: sizes.append(output.shape[2:])))
    with register(layer, lambda *_: None):
        expected = network(image)
    assert sizes == [(16, 24)]
    sizes.clear()
    torch.testing.assert_close(network(image), expected)
    assert len(sizes) > 1


@torch.no_grad()
def test_patching_is_restored_after_nested_context_and_exception():
    layer, image = torch.nn.Identity(), torch.rand(1, 1, 2, 2)
    layer.register_forward_hook(lambda *_: None)
    with pytest.raises(ZeroDivisionError), disable_patching_if_hooked(layer, image):
        with disable_patching_if_hooked(layer, image):
            pass
        assert not is_patching_enabled(image)
        raise ZeroDivisionError
    assert is_patching_enabled(image)
