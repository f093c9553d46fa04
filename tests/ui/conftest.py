import os
import socket
import time
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from adllie.photos.network_loading import open_network
from adllie.ui.environment import HOST, isolate_environment, open_listener
from adllie.ui.library import Library
from adllie.ui.storage import Storage
from adllie_model.inference.engine import Engine
from tests.photos.conftest import make_dark_image

OWNER = "owner"


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.01)


def write_noisy_photo(path, height=40, width=56, channels=3, gain=1, **options):
    noise = np.random.default_rng(0).integers(0, 8, (height, width, channels), np.uint8)
    Image.fromarray(gain * make_dark_image(height, width, channels) + noise).save(path, **options)
    return path


def upload_files(library, *paths, owner=OWNER):
    """Store copies of `paths` as Gradio does, and add them to `library`."""
    uploads = [library.storage.gradio_directory / uuid.uuid4().hex / path.name for path in paths]
    for upload, path in zip(uploads, paths, strict=True):
        upload.parent.mkdir()
        upload.write_bytes(path.read_bytes())
    return library.add_uploads(owner, uploads)


def restore_files(library, *paths):
    entries = upload_files(library, *paths)
    wait_until(lambda: not any(entry.is_pending for entry in entries))
    return entries


@pytest.fixture
def library(request, tmp_path):
    """An indirect parameter selects the weights."""
    library = Library(Engine(open_network(getattr(request, "param", None)), "cpu"), Storage(tmp_path / "storage"))
    yield library
    library.close()


@pytest.fixture
def server(library, monkeypatch):
    """A server in this process. Any connection to another address is blocked, and fails the test."""
    blocked_addresses, connect, getaddrinfo = [], socket.socket.connect, socket.getaddrinfo
    listener = open_listener(0)
    address = listener.getsockname()

    def check_address(target):
        if tuple(target[:2]) != address:
            blocked_addresses.append(target)
            raise OSError(f"the test blocks {target}")

    monkeypatch.setattr(socket.socket, "connect", lambda self, target: check_address(target) or connect(self, target))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kw: check_address(args) or getaddrinfo(*args, **kw))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    isolate_environment(library.storage)
    pytest.importorskip("gradio")
    from adllie.ui.server import run_server

    with listener, run_server(library, listener):
        yield SimpleNamespace(port=address[1], url=f"http://{HOST}:{address[1]}/")
    assert not blocked_addresses
