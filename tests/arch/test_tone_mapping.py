"""Properties of the tone mapping, on synthetic scenes. Levels are on the 8-bit scale."""

import colorsys
import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from adllie_arch.tone_mapping import (
    ToneControls,
    apply_parameters,
    build_parameters,
    compute_sample_indices,
    compute_thumbnail,
    estimate_exposure,
    tone_map,
)

SIZE = 128
SUBJECT = (..., slice(40, 128), slice(40, 88))
EXTREME_CONTROLS = [(0, 1), (5, 2), (0, 2), (-5, 0)]  # exposure and shadows


def make_texture(minimum, maximum, size=(SIZE, SIZE), channel_count=1):
    """Return a (1, 3, H, W) image of random blobs between two levels; grey unless `channel_count` is 3."""
    coarse = torch.rand(1, channel_count, 32, 32, generator=torch.Generator().manual_seed(0))
    return (minimum + (maximum - minimum) * F.interpolate(coarse, size, mode="bilinear")).repeat(
        1, 3 // channel_count, 1, 1
    ) / 255


def make_scene(background_level, subject):
    scene = torch.full((1, 3, SIZE, SIZE), background_level / 255)
    scene[SUBJECT] = subject[SUBJECT]
    return scene


def make_night_scene():
    scene = make_texture(4, 40)
    scene[:, :, :48] = 5 / 255
    scene[:, :, 70:78, 20:30] = scene[:, :, 80:88, 90:100] = 1
    return scene


def to_colour(*levels):
    return torch.tensor(levels).view(1, 3, 1, 1) / 255


def get_mean_level(image):
    return 255 * image.mean().item()


def estimate_parameters(image, *controls):
    thumbnail = compute_thumbnail(image)
    return build_parameters(thumbnail, estimate_exposure(thumbnail), ToneControls(*controls))


def test_well_exposed_photo_is_unchanged():
    image = make_texture(10, 250, channel_count=3)
    torch.testing.assert_close(tone_map(image), image, atol=1e-6, rtol=0)


@pytest.mark.parametrize("maximum", [12, 30, 80])
def test_underexposed_photo_reaches_a_normal_mean(maximum):
    assert 100 < get_mean_level(tone_map(make_texture(0, maximum))) < 160


@pytest.mark.parametrize("light_level", [160, 255])
@pytest.mark.parametrize("maximum", [8, 25, 70])
@pytest.mark.parametrize("shape", [(2, 3), (9, 9), (2, 40)])
def test_light_of_half_a_percent_does_not_change_the_exposure(shape, maximum, light_level):
    image = make_texture(0, maximum, channel_count=3)
    expected_mean = get_mean_level(tone_map(image)[:, :, 40:])
    image[:, :, 20 : 20 + shape[0], 50 : 50 + shape[1]] = light_level / 255
    assert get_mean_level(tone_map(image)[:, :, 40:]) == pytest.approx(expected_mean, rel=0.1)


def test_room_with_a_window_is_brightened():
    room = make_texture(4, 30)
    room[:, :, 10:50, 20:60] = 1
    assert get_mean_level(tone_map(room)[:, :, 64:]) > 100


def test_night_scene_keeps_a_dark_sky():
    scene = make_night_scene()
    result = tone_map(scene)
    assert get_mean_level(result[:, :, :40]) < 25
    assert get_mean_level(result[:, :, 96:]) > 2 * get_mean_level(scene[:, :, 96:])


def test_backlit_subject_is_lifted_and_the_sky_is_not():
    scene = make_scene(220, make_texture(10, 40))
    result = tone_map(scene)
    assert get_mean_level(result[SUBJECT]) > 2 * get_mean_level(scene[SUBJECT])
    assert get_mean_level(result[:, :, :30]) == pytest.approx(220, abs=2)


def test_subject_in_front_of_a_bright_textured_background_is_lifted():
    scene = make_texture(90, 255)
    scene[SUBJECT] = make_texture(10, 40)[SUBJECT]
    assert get_mean_level(tone_map(scene)[SUBJECT]) > 2 * get_mean_level(scene[SUBJECT])


@pytest.mark.parametrize(("dark_level", "light_level"), [(15, 220), (25, 120), (30, 70)])
def test_edge_has_no_halo(dark_level, light_level):
    result = 255 * tone_map(
        make_scene(light_level, torch.full((1, 3, SIZE, SIZE), dark_level / 255)), ToneControls(0, 2)
    )
    row = result[0, 0, 100]
    for side in (row[:40], row[40:88]):
        assert side.max() - side.min() < 3


def test_portrait_on_a_black_backdrop_keeps_its_skin_tones():
    scene = make_scene(4, make_texture(110, 220) * to_colour(255, 200, 170))
    assert get_mean_level(tone_map(scene)[SUBJECT]) < 1.1 * get_mean_level(scene[SUBJECT])


@pytest.mark.parametrize(("backdrop_level", "expected_ratio"), [(1, 1.0), (5, 0.75)])
def test_raised_black_level_is_amplified_less(backdrop_level, expected_ratio):
    scene = make_scene(backdrop_level, make_texture(15, 50))
    parameters = estimate_parameters(scene)
    uncorrected = apply_parameters(scene, parameters._replace(black_level=torch.zeros(1)))
    assert (tone_map(scene) / uncorrected)[0, 0, 0, 0] == pytest.approx(expected_ratio, abs=0.05)


def test_green_cast_is_not_amplified():
    red, green, blue = 255 * tone_map(make_texture(2, 14) + to_colour(0, 1.5, 0)).mean((0, 2, 3))
    assert 0 <= green - (red + blue) / 2 < 4  # the gain alone would give about 20


def test_dark_green_object_on_a_grey_wall_stays_green():
    image = torch.full((1, 3, SIZE, SIZE), 14 / 255)
    image[:, :, 40:90, 40:80] = to_colour(1, 4, 0)
    red, green, blue = tone_map(image)[0, :, 64, 60]
    assert green > 1.8 * max(red, blue)


@pytest.mark.parametrize("controls", [ToneControls(4, 1), ToneControls(0, 2), ToneControls(3, 2)])
def test_strong_settings_raise_black_less_than_midtones(controls):
    image = make_texture(0, 60)
    image[:, :, :8, :8], image[:, :, :8, -8:] = 1 / 255, 30 / 255
    parameters = estimate_parameters(image, *controls)
    uncorrected = apply_parameters(image, parameters._replace(black_level=estimate_parameters(image).black_level))
    ratios = (tone_map(image, controls) / uncorrected)[0, 0, 0]
    assert ratios[0] < 0.7
    assert ratios[-1] > 0.9


@pytest.mark.parametrize("colour", [(255, 140, 20), (255, 90, 60), (60, 110, 255), (70, 255, 60)])
def test_coloured_light_keeps_its_hue_and_most_of_its_saturation(colour):
    result = tone_map(make_texture(10, 60) * to_colour(*colour)).mean((0, 2, 3)).tolist()
    (hue, saturation, _), (expected_hue, input_saturation, _) = (colorsys.rgb_to_hsv(*rgb) for rgb in (result, colour))
    assert hue == pytest.approx(expected_hue, abs=0.02)
    assert saturation > 0.75 * input_saturation


@pytest.mark.parametrize("controls", EXTREME_CONTROLS)
def test_no_value_is_raised_into_the_highlights(controls):
    parameters = estimate_parameters(make_texture(0, 10), *controls)
    image = torch.rand(1, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    result = apply_parameters(image, parameters)
    assert result.min() >= 0
    assert (result <= image.amax(1, keepdim=True).clamp(min=245 / 255) + 1e-5).all()


@pytest.mark.parametrize("controls", EXTREME_CONTROLS)
@pytest.mark.parametrize("make_image", [make_night_scene, lambda: make_scene(220, make_texture(2, 12))])
def test_mapping_is_monotonic_at_every_position(make_image, controls):
    ramp = torch.linspace(0, 1, 256).view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
    result = apply_parameters(ramp, estimate_parameters(make_image(), *controls))
    assert (result.diff(dim=0) > -1e-6).all()
    assert result[0].max() == 0


@pytest.mark.parametrize("size", [(1, 1), (1, 700), (3, 2)])
@pytest.mark.parametrize("value", [-0.1, 0.0, 1e-4, 1.0, 1.5])
def test_constant_image_of_any_size_stays_constant_and_in_range(value, size):
    result = tone_map(torch.full((1, 3, *size), value))
    assert result.shape == (1, 3, *size)
    assert 0 <= result.min() <= result.max() <= min(result.min() + 1e-5, 1)


def test_strips_equal_the_whole_image():
    image = make_texture(0, 40, (150, 333), channel_count=3)
    parameters = estimate_parameters(image)
    tiled = torch.cat([apply_parameters(image[:, :, top : top + 149], parameters, top, 150) for top in (0, 149)], 2)
    torch.testing.assert_close(tiled, tone_map(image), atol=1e-6, rtol=0)


def test_sampled_rows_and_columns_give_the_same_thumbnail():
    image = make_texture(0, 255, (70, 1300))
    sampled = image[:, :, compute_sample_indices(70)][..., compute_sample_indices(1300)]
    assert torch.equal(compute_thumbnail(sampled), compute_thumbnail(image))


def test_images_of_a_batch_are_independent():
    images = [make_night_scene(), make_texture(0, 20), make_texture(10, 250)]
    torch.testing.assert_close(tone_map(torch.cat(images)), torch.cat([tone_map(image) for image in images]))


def test_shared_exposure_preserves_the_order_of_a_series():
    series = torch.cat([make_texture(0, 20), make_texture(0, 40)])
    thumbnail = compute_thumbnail(series)
    darker, brighter = apply_parameters(series, build_parameters(thumbnail, estimate_exposure(thumbnail[1:])))
    assert darker.mean() < 0.7 * brighter.mean()


def test_fade_has_no_jump():
    frames = make_texture(0, 255) * torch.linspace(0.3, 0.8, 26).view(-1, 1, 1, 1)
    assert 255 * tone_map(frames).mean((1, 2, 3)).diff().abs().max() < 12


@pytest.mark.parametrize("exposure", [-2, -1, 1])
def test_exposure_is_in_stops_of_linear_light(exposure):
    image = make_texture(10, 250)
    image[:, :, :4, :4], image[:, :, -4:, -4:] = 50 / 255, 0  # black, so that no black level is subtracted
    ratio = tone_map(image, ToneControls(exposure, 0))[0, 0, 0, 0] / image[0, 0, 0, 0]
    assert 2.2 * math.log2(ratio) == pytest.approx(exposure, abs=0.1)


def test_shadows_control_scales_the_lift():
    scene = make_scene(220, make_texture(10, 40))
    levels = [get_mean_level(tone_map(scene, ToneControls(shadows=amount))[SUBJECT]) for amount in (0, 0.5, 1, 2)]
    assert levels[0] == pytest.approx(get_mean_level(scene[SUBJECT]))
    assert all(higher > 1.1 * lower for lower, higher in itertools.pairwise(levels))


@pytest.mark.parametrize("amount", [-1, 1])
def test_contrast_scales_the_distance_from_mid_grey(amount):
    image = make_texture(10, 250)
    change = tone_map(image, ToneControls(contrast=amount)) - image
    assert (amount * change * (image - 0.5)).min() > -1e-6
    assert 20 < 255 * change.abs().max() < 30


@pytest.mark.parametrize("amount", [-1, 0.5])
def test_saturation_scales_chroma_and_keeps_luma(amount):
    image, luma_weights = make_texture(90, 190, channel_count=3), 255 * to_colour(0.2126, 0.7152, 0.0722)
    result = tone_map(image, ToneControls(saturation=amount))
    torch.testing.assert_close(result.diff(dim=1), (1 + amount) * image.diff(dim=1))
    torch.testing.assert_close((result * luma_weights).sum(1), (image * luma_weights).sum(1))


@pytest.mark.parametrize(("name", "expected_signs"), [("temperature", [1, -1]), ("tint", [1, 1])])
@pytest.mark.parametrize("amount", [-0.5, 0.5])
def test_temperature_and_tint_move_along_their_axes(name, expected_signs, amount):
    image = make_texture(10, 250)
    change = (tone_map(image, ToneControls(**{name: amount})) - image).mean((0, 2, 3)) / amount
    assert (255 * change[[0, 2]] * torch.tensor(expected_signs) > 10).all()  # red and blue
    assert abs(change @ torch.tensor([0.2126, 0.7152, 0.0722])) < 2 / 255


@pytest.mark.parametrize("maximum", [40, 200])
def test_automatic_white_balance_removes_a_cast(maximum):
    image = make_texture(5, maximum) * to_colour(255, 215, 170)
    kept, balanced = (tone_map(image, ToneControls(auto_white_balance=flag)).mean((0, 2, 3)) for flag in (False, True))
    assert balanced.std() < 0.3 * kept.std()


@pytest.mark.parametrize("amounts", list(itertools.product([-1, 1], repeat=3)))
def test_colour_controls_are_monotonic_and_keep_black_and_white(amounts):
    ramp = torch.linspace(0, 1, 64).view(-1, 1, 1, 1).expand(-1, 3, 1, 1)
    result = apply_parameters(ramp, estimate_parameters(make_night_scene(), 0, 1, amounts[0], 0, True, *amounts[1:]))
    assert (result.diff(dim=0) > 0).all()
    torch.testing.assert_close(result[[0, -1]], ramp[[0, -1]])


def test_no_tensor_is_read_on_the_host():
    controls = ToneControls(1, 2, 0.5, 0.5, True, 0.5, 0.5)
    assert tone_map(torch.empty(2, 3, 30, 50, device="meta"), controls).shape == (2, 3, 30, 50)


def test_autocast_does_not_change_the_result():
    scene = make_night_scene()
    with torch.autocast("cpu", torch.bfloat16):
        result = tone_map(scene)
    assert torch.equal(result, tone_map(scene))


@pytest.mark.filterwarnings("ignore")
def test_onnx_export_runs_at_other_sizes():
    onnxruntime = pytest.importorskip("onnxruntime")

    class ToneMapper(torch.nn.Module):
        def forward(self, image):
            return tone_map(image)

    file, axes = io.BytesIO(), {"image": {0: "batch", 2: "height", 3: "width"}}
    options = {"input_names": ["image"], "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(ToneMapper(), (make_texture(0, 255, (40, 60)),), file, **options)
    session = onnxruntime.InferenceSession(file.getvalue())
    for image in (make_night_scene().repeat(2, 1, 1, 1), make_texture(0, 9, (1, 1)), make_texture(0, 20, (601, 7), 3)):
        (actual,) = session.run(None, {"image": image.numpy()})
        torch.testing.assert_close(torch.from_numpy(actual), tone_map(image), atol=1e-4, rtol=0)
