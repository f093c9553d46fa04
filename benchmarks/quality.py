"""The scores of docs/results.md and docs/tone-mapping.md, for the packaged models or any checkpoint.

python benchmarks/quality.py detail PAIRS                         gain in detail on real high-ISO pairs
python benchmarks/quality.py fitted datasets/LOLv1 --hold-out 24  PSNR and SSIM after a global colour fit
python benchmarks/quality.py pairs datasets/LOLv1                 PSNR and SSIM, also mean-matched, and chroma error
python benchmarks/quality.py noisier datasets/LOLv1               the same, attacked at k = sigma = 3e-4
python benchmarks/quality.py shot datasets/LOLv1 --jpeg 90        estimates of added shot noise
python benchmarks/quality.py clipped DIRECTORY                    newly clipped pixels
python benchmarks/quality.py light DIRECTORY                      how a small light changes the rest of a photo
python benchmarks/quality.py lit DIRECTORY                        how little well-lit photos change

PAIRS has the subdirectories low and high. benchmarks/photos.py measures time and memory.
"""

import argparse
import io
import itertools
import json
import math
import statistics
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import gaussian_blur

from adllie import enhance
from adllie.photos.network_loading import open_network
from adllie_model.data.pairing import find_split
from adllie_model.data.scenes import select_held_out_names
from adllie_model.evaluation.scoring import Scorer, convert_to_8bit_range
from adllie_model.image_io.images import to_array, to_tensor
from adllie_model.inference.engine import Engine
from adllie_model.metrics.registry import build_metrics
from adllie_model.pds import PDS, apply_attack

DETAIL_BLUR_STD = 8  # pixels; errors of a larger scale count as exposure
CLIPPED_LEVEL = 254  # in any channel
LIGHTS = [(0.0004, 255), (0.005, 255), (0.005, 180)]  # the fraction of the frame, and the level


def iterate_pairs(arguments, paired=True):
    """Yield each name, input and reference. Images are (3, H, W) on [0, 1]."""
    source = arguments.source
    images = find_split(source if paired else None, source, "train" if arguments.hold_out else "test")
    names = select_held_out_names(images, arguments.hold_out)
    pairs = [pair for pair in images.pairs if not names or pair.name in names]
    for pair in pairs[:: math.ceil(len(pairs) / arguments.quick) if arguments.quick else 1]:
        yield pair.name, to_tensor(images.low.read_image(pair.low)), to_tensor(images.high.read_image(pair.high))


def enhance_image(network, image, arguments):
    """Return the 8-bit result of `adllie.enhance`, or the network's output, which may be too dark to round."""
    if arguments.network_only:
        return network(image[None])[0].clamp(0, 1)
    return to_tensor(enhance(to_array(image), network, **arguments.controls))


def attack_image(image, shot, read, seed):
    return apply_attack(image[None], PDS().attack(image[None], shot, read, seed), noise_only=True, levels=255)[0]


def compress_jpeg(pixels, quality):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return np.array(Image.open(file))


def fit_colours(image, reference):
    """Map `image` onto `reference` with one least-squares cubic in red, green and blue."""
    colours = image.flatten(1).double()
    colours = (colours - colours.mean()) / (colours.std() + 1e-6)
    terms = [torch.ones_like(colours[0]), *(3 * (colours / 3).tanh())]  # tanh bounds the leverage of highlights
    basis = torch.stack([a * b * c for a, b, c in itertools.combinations_with_replacement(terms, 3)])
    gram = basis @ basis.T + 1e-2 * torch.eye(len(basis))
    return (torch.linalg.solve(gram, basis @ reference.flatten(1).double().T).T @ basis).view_as(reference).float()


def compute_psnr(error):
    return -10 * math.log10(max(error.square().mean().item(), 1e-10))


def compute_detail_psnr(image, reference):
    """Return the PSNR of the error that remains after the colour fit and a high-pass filter."""
    error = blurred = fit_colours(image, reference) - reference
    for kernel_size in ([6 * DETAIL_BLUR_STD + 1, 1], [1, 6 * DETAIL_BLUR_STD + 1]):
        blurred = gaussian_blur(blurred, kernel_size, DETAIL_BLUR_STD)
    return compute_psnr(error - blurred)


def compute_chroma_error(image, reference):
    """Return the mean distance in CIELAB's a and b, at quarter size, after matching the mean level."""
    image, reference = (F.avg_pool2d(pixels, 4).permute(1, 2, 0).numpy() for pixels in (image, reference))
    image = (image * (reference.mean() / image.mean())).clip(0, 1)
    result_lab, reference_lab = (cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab) for pixels in (image, reference))
    return float(np.linalg.norm((result_lab - reference_lab)[..., 1:], axis=2).mean())


def format_mean_scores(scorer):
    return ", ".join(f"{key} {value:.4f}" for key, value in scorer.finish().mean.items())


def measure_detail_gain(network, arguments):
    input_scores, gains_by_camera = [], {}
    for name, noisy, reference in iterate_pairs(arguments):
        input_scores.append(compute_detail_psnr(noisy, reference))
        gain = compute_detail_psnr(enhance_image(network, noisy, arguments), reference) - input_scores[-1]
        gains_by_camera.setdefault(name.partition("_")[0], []).append(gain)
    gains = list(itertools.chain(*gains_by_camera.values()))
    print(f"{len(gains)} pairs: input {statistics.mean(input_scores):.2f} dB", end=", ")
    print(f"gain {statistics.mean(gains):.2f} dB, worst {min(gains):.2f}; by name prefix:", end=" ")
    print(", ".join(f"{camera} {statistics.mean(values):.2f}" for camera, values in gains_by_camera.items()))


def score_fitted_pairs(network, arguments):
    scorer = Scorer(build_metrics(arguments.metrics.split(","), {}))
    for name, low, high in iterate_pairs(arguments):
        result = fit_colours(enhance_image(network, low, arguments), high)
        scorer.add(name, convert_to_8bit_range(result), convert_to_8bit_range(high))
    print(f"{len(scorer.rows)} pairs, after a colour fit: {format_mean_scores(scorer)}")


def score_pairs(network, arguments, noise=0):
    scorers = [Scorer(build_metrics(arguments.metrics.split(","), {}), matched) for matched in (False, True)]
    chroma_errors = []
    for seed, (name, low, high) in enumerate(iterate_pairs(arguments)):
        result = enhance_image(network, attack_image(low, noise, noise, seed) if noise else low, arguments)
        chroma_errors.append(compute_chroma_error(result, high))
        for scorer in scorers:
            scorer.add(name, convert_to_8bit_range(result), convert_to_8bit_range(high))
    plain, matched = map(format_mean_scores, scorers)
    print(f"{len(scorers[0].rows)} pairs: {plain}; mean-matched: {matched}", end="; ")
    print(f"chroma error {statistics.mean(chroma_errors):.2f}")


def score_attacked_pairs(network, arguments):
    score_pairs(network, arguments, noise=3e-4)


def measure_shot_estimates(network, arguments):
    engine, lows = Engine(network, "cpu"), [low for _, low, _ in iterate_pairs(arguments)]
    for added in (3e-5, 1e-4, 3e-4, 1e-3):
        photos = [to_array(attack_image(low, added, 0, seed)) for seed, low in enumerate(lows)]
        if arguments.jpeg:
            photos = [compress_jpeg(photo, arguments.jpeg) for photo in photos]
        ratios = np.array([engine.estimate_noise(photo)[0] for photo in photos]) / added
        spread = f"{ratios.min():.3g} to {ratios.max():.3g} times that, median {np.median(ratios):.3g}"
        outlier_count = (abs(np.log(ratios)) > math.log(3)).sum()
        print(f"k {added:.0e} is read as {spread}; {outlier_count} of {len(ratios)} are off by over 3")


def measure_clipping(network, arguments):
    fractions = []
    for name, _, photo in iterate_pairs(arguments, paired=False):
        before, after = (to_array(image).max(2) for image in (photo, enhance_image(network, photo, arguments)))
        fractions.append((((after >= CLIPPED_LEVEL) & (before < CLIPPED_LEVEL)).mean(), name))
    worst = ", ".join(f"{name} {fraction:.3%}" for fraction, name in sorted(fractions, reverse=True)[:3])
    print(f"{len(fractions)} photos: {sum(fraction >= 0.005 for fraction, _ in fractions)} over 0.5%; worst {worst}")


def measure_light_effect(network, arguments):
    """Add one square light at a random position, and compare the mean level of the other pixels."""
    random, ratios = np.random.default_rng(0), {light: [] for light in LIGHTS}
    for _, _, photo in iterate_pairs(arguments, paired=False):
        expected = enhance_image(network, photo, arguments)
        for area, level in LIGHTS:
            side, is_light = round(math.sqrt(area * photo[0].numel())), torch.zeros_like(photo, dtype=torch.bool)
            top, left = (random.integers(length - side) for length in photo.shape[1:])
            is_light[:, top : top + side, left : left + side] = True
            result = enhance_image(network, photo.masked_fill(is_light, level / 255), arguments)
            ratios[area, level].append((result[~is_light].mean() / expected[~is_light].mean()).item())
    for (area, level), values in ratios.items():
        print(f"{area:.2%} at level {level}: {min(values):.2f} to {max(values):.2f} times as bright", end=", ")
        print(
            f"median {np.median(values):.2f}; {sum(abs(value - 1) > 0.1 for value in values)} of {len(values)} over 10%"
        )


def measure_well_lit_change(network, arguments):
    scores = sorted(
        (compute_psnr(enhance_image(network, photo, arguments) - photo), name)
        for name, _, photo in iterate_pairs(arguments, paired=False)
    )
    worst = ", ".join(f"{name} {score:.1f}" for score, name in scores[:3])
    print(f"{len(scores)} photos: {sum(score < 35 for score, _ in scores)} under 35 dB; worst {worst}", end="; ")
    print(f"median {statistics.median(score for score, _ in scores):.1f}")


if __name__ == "__main__":
    measures = {
        "detail": measure_detail_gain,
        "fitted": score_fitted_pairs,
        "pairs": score_pairs,
        "noisier": score_attacked_pairs,
        "shot": measure_shot_estimates,
        "clipped": measure_clipping,
        "light": measure_light_effect,
        "lit": measure_well_lit_change,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("source", type=Path)
    parser.add_argument("--weights", help="a checkpoint, or a packaged model's name")
    parser.add_argument("--network-only", action="store_true", help="score the result before tone mapping")
    parser.add_argument(
        "--quick", type=int, nargs="?", const=12, metavar="N", help="at most N (12) evenly spaced images"
    )
    parser.add_argument("--hold-out", type=int, default=0, metavar="N", help="score N held-out training scenes")
    parser.add_argument("--jpeg", type=int, metavar="QUALITY", help="for shot: compress the noisy images")
    parser.add_argument("--controls", type=json.loads, default={}, metavar="JSON", help="keywords of adllie.enhance")
    parser.add_argument("--metrics", default="psnr,ssim", help="as adllie evaluate")
    arguments = parser.parse_args()
    measures[arguments.measure](open_network(arguments.weights).eval(), arguments)
