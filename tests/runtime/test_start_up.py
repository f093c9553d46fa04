import os
import threading

import pytest

from adllie_model.runtime import progress
from adllie_model.runtime.compilation import configure_compile_cache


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
