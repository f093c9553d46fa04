from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import adllie
from adllie.photos import batch
from adllie.photos.output_plan import InputPhoto, Job, Output
from adllie_arch.errors import UserError
from adllie_model.inference import engine
from adllie_model.inference.threads import PoolSize
from tests.inference.fixtures import PLAIN_PIPELINE, RecordingGain, make_images


def test_failed_photos_are_named_and_the_rest_are_written(tmp_path, monkeypatch):
    for name in ("choose_reader_pool", "choose_writer_pool"):
        monkeypatch.setattr(batch, name, lambda device: PoolSize(3, 6))
    images = make_images(5) + make_images(1, 330, 640) + make_images(2)  # index 5 is tiled
    images[1][0, 0] = 255
    names = [Path(f"{index}.png") for index in range(len(images))]
    jobs = [Job(InputPhoto(tmp_path / name, name), Output(tmp_path / "out" / name)) for name in names]
    for job, image in zip(jobs, images, strict=True):
        Image.fromarray(image).save(job.photo.path)
    jobs[3].photo.path.write_bytes(b"corrupt")
    network, errors, progress = RecordingGain(), {}, []
    runner = engine.Engine(network, "cpu", memory=0.01, batch_pixels=1000)
    batch.enhance_files(runner, jobs, PLAIN_PIPELINE, progress.append, errors.__setitem__)
    assert errors.keys() == set(jobs)
    assert "1.png: the network's result is not finite" in str(errors[jobs[1]])
    assert "3.png" in str(errors[jobs[3]])
    assert [job.target.path.exists() for job in jobs] == [errors[job] is None for job in jobs]
    for index in (0, 2, 4, 5, 6, 7):
        np.testing.assert_array_equal(Image.open(jobs[index].target.path), 2 * images[index])
    assert [size for size in network.batch_sizes if size > 1] == [4, 2]
    assert sum(progress) == pytest.approx(6)


def test_a_4d_tensor_is_batched_and_a_failed_sample_is_named(monkeypatch):
    monkeypatch.setattr(engine, "choose_batch_pixels", lambda *_: 3 * 5 * 7)
    network, batch = RecordingGain(), 0.4 * torch.rand(5, 3, 5, 7)
    torch.testing.assert_close(adllie.enhance(batch, network), 2 * batch)
    assert network.batch_sizes == [3, 2]
    batch[4] = 1
    with pytest.raises(UserError, match=r"image 4 of the batch.*not finite"):
        adllie.enhance(batch, network)
