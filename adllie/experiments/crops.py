"""Figs. 5 and 6: results side by side, each with an enlarged crop. Requires matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError, suggest_alternative
from adllie_arch.loading import load_network
from adllie_arch.tone_mapping import tone_map_output
from adllie_model.data.pairing import Pair, PairedImages, find_pairs, find_split
from adllie_model.image_io.images import to_array, to_tensor
from adllie_model.inference.engine import Engine

Box = tuple[int, ...]  # the left, top and side of a square
_DEFAULT_IMAGE_COUNT, _MAX_IMAGE_COUNT = 3, 200
_COLUMN_INCHES = 2.4
_YELLOW = "#f0e442"


class Comparison(NamedTuple):
    name: str
    box: Box
    columns: list[tuple[str, np.ndarray]]  # (title, 8-bit RGB image)


def find_detailed_box(image: np.ndarray) -> Box:
    """Return the square with the highest edge energy. Its side is a quarter of the shorter side of `image`."""
    side = max(min(image.shape[:2]) // 4, 1)
    edges = np.abs(cv2.Laplacian(cv2.GaussianBlur(image.mean(2), (0, 0), 1.5), cv2.CV_64F))
    integral = cv2.integral(edges)
    energy = integral[side:, side:] - integral[:-side, side:] - integral[side:, :-side] + integral[:-side, :-side]
    top, left = np.unravel_index(energy.argmax(), energy.shape)
    return int(left), int(top), side


def _find_pair(images: PairedImages, name: str) -> Pair:
    pairs = {pair.name.casefold(): pair for pair in images.pairs}
    for key in (name.casefold(), name.casefold().rpartition(".")[0]):
        if key in pairs:
            return pairs[key]
    raise UserError(
        f"{images.low.root} has no image '{name}': {suggest_alternative(name, [p.name for p in images.pairs[:50]])}"
    )


def _load_outputs(
    title: str, source: Path | Backbone, inputs: Mapping[str, np.ndarray], device: str | None
) -> dict[str, np.ndarray]:
    """Return a method's output for each input name. `source` is a directory of results, a checkpoint or a network."""
    if isinstance(source, Path) and source.is_dir():
        results = find_pairs(source, source)
        return {name: results.low.read_image(_find_pair(results, name).low) for name in inputs}
    engine, outputs = Engine(load_network(source) if isinstance(source, Path) else source, device), {}
    for name, image in inputs.items():
        try:
            outputs[name] = to_array(tone_map_output(engine.network, engine.run_image(image)).cpu())
        except UserError as error:
            raise UserError(f"{title} failed on {name}: {error}") from error
    return outputs


def build_comparisons(
    input_root: Path,
    reference_root: Path | None,
    methods: Sequence[tuple[str, Path | Backbone]],
    boxes: Sequence[tuple[str, Box | None]],
    device: str | None,
) -> list[Comparison]:
    """Return one row for each (image name, box). If `boxes` is empty, three evenly spaced images are used."""
    if len(dict(methods)) < len(methods):
        raise UserError("two methods have the same title: rename one")
    if (len(methods) + 2) * len(boxes) > _MAX_IMAGE_COUNT:
        raise UserError(f"a figure holds at most {_MAX_IMAGE_COUNT} images: pass fewer --images")
    images = find_split(input_root, reference_root, "test")
    indices = (step * len(images.pairs) // _DEFAULT_IMAGE_COUNT for step in range(_DEFAULT_IMAGE_COUNT))
    boxes = boxes or list(dict.fromkeys(images.pairs[index].name for index in indices).items())
    selection = [(_find_pair(images, name), box) for name, box in boxes]
    decoded = {pair.name: images.load(pair) for pair, _ in selection}
    inputs = {name: input_image for name, (input_image, _) in decoded.items()}
    outputs = {title: _load_outputs(title, source, inputs, device) for title, source in methods}
    rows = []
    for pair, box in selection:
        input_image, reference = decoded[pair.name]
        columns = [("Input", input_image), *([("Reference", reference)] if reference_root else [])]
        columns += [(title, by_name[pair.name]) for title, by_name in outputs.items()]
        height, width = input_image.shape[:2]
        for title, image in columns:
            if image.shape != input_image.shape:
                raise UserError(f"{title}'s {pair.name} is not {width}x{height} like its input: pass full-size results")
        if box and max(box[0] - width, box[1] - height) + box[2] > 0:
            raise UserError(f"the box of {pair.name} does not fit its {width}x{height} pixels: move or shrink it")
        columns = [(title, to_array(to_tensor(image))) for title, image in columns]
        # The default box depends on no method's output, so that it favours none.
        rows.append(Comparison(pair.name, box or find_detailed_box(reference), columns))
    return rows


def plot_comparisons(rows: Sequence[Comparison]) -> Figure:
    """Plot Figs. 5 and 6: each full image above its crop, enlarged without interpolation."""
    heights = [ratio for row in rows for ratio in (np.divide(*row.columns[0][1].shape[:2]), 1)]
    column_count = len(rows[0].columns)
    figure = Figure((_COLUMN_INCHES * column_count + 0.25, _COLUMN_INCHES * sum(heights) + 0.3))
    figure.set_layout_engine("compressed", w_pad=0.02, h_pad=0.02, wspace=0, hspace=0)
    grid = figure.subplots(2 * len(rows), column_count, height_ratios=heights, subplot_kw={"xticks": [], "yticks": []})
    for row, image_row, crop_row in zip(rows, grid[::2], grid[1::2], strict=True):
        image_row[0].set_ylabel(row.name, parse_math=False)
        for (_, image), image_axes, crop_axes in zip(row.columns, image_row, crop_row, strict=True):
            image_axes.imshow(image)
            left, top, side = row.box
            image_axes.add_patch(Rectangle((left - 0.5, top - 0.5), side, side, fill=False, edgecolor=_YELLOW))
            crop_axes.imshow(image[top : top + side, left : left + side], interpolation="nearest")
    for (title, _), axes in zip(rows[0].columns, grid[0], strict=True):
        axes.set_title(title, parse_math=False)
    return figure
