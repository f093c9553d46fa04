import threading

import numpy as np
import pytest
import torch
from PIL import Image

from adllie_arch.errors import UserError
from adllie_model.data.pairing import find_pairs
from adllie_model.evaluation import validator
from adllie_model.evaluation.image_sets import score_images
from adllie_model.evaluation.scoring import Scorer
from adllie_model.inference.engine import Engine
from adllie_model.metrics.registry import build_metrics
from tests.inference.fixtures import (
    RecordingGain,
    build_psnr_validator,
    force_compiling,
    make_images,
    make_loader_items,
)

IMAGES = make_images(5)


@pytest.mark.parametrize("ensemble", [False, True])
def test_evaluate_scores_do_not_depend_on_the_batch_size(pairs, ensemble):
    network, images, scores = RecordingGain(3.0), find_pairs(pairs / "low", pairs / "high", "{}"), []
    for batch_size in (1, 4):
        scorer = Scorer(build_metrics(["psnr", "ssim"], {}))
        score_images(scorer, images, True, torch.device("cpu"), network, ensemble, batch_size * 40 * 48)
        scores.append(list(scorer.finish().images.items()))
    assert scores[0] == scores[1]
    assert set(network.batch_sizes) == {1, 4, 2}


def test_validation_saves_batched_results_in_background_threads(tmp_path, monkeypatch):
    threads, write_image = set(), validator.write_image

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        write_image(*arguments)

    monkeypatch.setattr(validator, "write_image", record_thread)
    network = RecordingGain()
    accumulator = build_psnr_validator(batch_pixels=600).score_loader(network, make_loader_items(IMAGES), tmp_path)
    assert network.batch_sizes == [3, 2] and threading.current_thread() not in threads
    assert accumulator.scorer.finish().images == {str(index): {"psnr": np.inf} for index in range(5)}
    for index, image in enumerate(IMAGES):
        np.testing.assert_array_equal(Image.open(tmp_path / f"{index}.png"), 2 * image)


def test_validation_raises_a_write_error(tmp_path):
    (tmp_path / "4.png").mkdir()
    with pytest.raises(OSError, match=r"4\.png"):
        build_psnr_validator().score_loader(RecordingGain(), make_loader_items(IMAGES), tmp_path)


def test_validation_names_the_non_finite_image_of_a_batch():
    items = make_loader_items(IMAGES)
    items[1]["lq"].fill_(1)
    with pytest.raises(UserError, match="result for 1 is not finite"):
        build_psnr_validator(batch_pixels=600).score_loader(RecordingGain(), items)


def test_compiled_validation_uses_the_current_weights(monkeypatch):
    create_runner = Engine.create_runner
    monkeypatch.setattr(Engine, "create_runner", lambda *arguments: force_compiling(create_runner(*arguments)))
    network, instance = RecordingGain(1.0), build_psnr_validator()
    assert instance.score_loader(network, make_loader_items(IMAGES)).scorer.finish().mean["psnr"] < 40
    network.gain.data.fill_(2)
    scores = instance.score_loader(network, make_loader_items(IMAGES)).scorer.finish()
    assert [row["psnr"] for row in scores.images.values()] == [np.inf] * 5
    assert network.batch_sizes == [1, 1]  # the other batches ran in the copies
