import os
import threading

import pytest
import torch
from torch import nn

from adllie_model.runtime import progress
from adllie_model.runtime.compilation import configure_compile_cache
from adllie_model.runtime.graph_cache import StoredFunction


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    return tmp_path


def test_the_compile_cache_is_in_the_users_cache_directory(cache_home):
    assert configure_compile_cache() == str(cache_home / "adllie/compiled")
    assert os.environ["TRITON_CACHE_DIR"] == str(cache_home / "adllie/compiled/triton")


def test_the_users_own_cache_directory_is_kept(cache_home):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_home / "mine")
    assert configure_compile_cache() == str(cache_home / "mine")


def test_an_unusable_cache_directory_falls_back_to_the_temporary_one(cache_home):
    (cache_home / "adllie").write_text("")
    assert "torchinductor_" in configure_compile_cache()


def test_progress_is_logged_until_the_block_ends(monkeypatch):
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.01)
    lines, logged_twice, thread_count = [], threading.Event(), threading.active_count()

    def log(line):
        lines.append(line)
        if len(lines) > 2:
            logged_twice.set()

    with progress.report_compile_progress(log, "/cache"):
        assert logged_twice.wait(30)
    assert "/cache" in lines[0]
    assert all(line.startswith("Still compiling") for line in lines[1:-1])
    assert lines[-1].startswith("Compiled in")
    assert threading.active_count() == thread_count


def count_traces(network, image, directory):
    """Compile as a new process would. Return the number of graphs traced, after checking both passes."""
    stats = torch._dynamo.utils.counters["stats"]
    initial_count, results = stats["unique_graphs"], []
    for call in (call_layer, StoredFunction(call_layer, directory, backend="aot_eager")):
        output = call(network, image)
        results.append([output, *torch.autograd.grad(output.sum(), list(network.parameters()))])
    torch.testing.assert_close(*results)
    return stats["unique_graphs"] - initial_count


def call_layer(layer, image):
    return layer(image)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions store only Inductor's code")
def test_a_stored_function_is_traced_again_only_if_its_structure_changes(tmp_path):
    def build_network(slope=0.1):
        return nn.Sequential(nn.Conv2d(3, 3, 3), nn.LeakyReLU(slope))

    image = torch.rand(1, 3, 8, 8)
    assert count_traces(build_network(), image, tmp_path) == 1
    assert count_traces(build_network(), torch.rand_like(image), tmp_path) == 0  # other weights and values
    assert count_traces(build_network(slope=0.2), image, tmp_path) == 1  # an attribute that no shape shows
    with torch.autocast("cpu"):
        assert count_traces(build_network(), image, tmp_path) == 1
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert count_traces(build_network(), image, tmp_path) == 1
