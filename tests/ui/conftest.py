import contextlib
import http.client
import json
import socket
import time
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image

from adllie.photos.network_loading import open_network
from adllie.ui.library import open_library
from adllie_model.inference.engine import Engine
from tests.photos.conftest import make_dark_image

OWNER = "owner"


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)


def write_noisy_photo(path, height=40, width=56, channels=3, gain=1, **options):
    noise = np.random.default_rng(0).integers(0, 8, (height, width, channels), np.uint8)
    Image.fromarray(gain * make_dark_image(height, width, channels) + noise).save(path, **options)
    return path


class Client:
    """Makes the requests of the page."""

    def __init__(self, port, owner=OWNER):
        self.port, self.owner, self.url = port, owner, f"http://127.0.0.1:{port}/"

    def send_request(self, route, method="GET", body=None, headers=None, **query):
        """Return the response, with its body as `content`."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, f"/{route}?{urlencode(query)}", body, {"X-Owner": self.owner, **(headers or {})})
            response = connection.getresponse()
            response.content = response.read()
        return response

    def get_content(self, route, **query):
        response = self.send_request(route, **query)
        assert response.status == 200, response.content
        return response.content

    def list_photos(self):
        return json.loads(self.get_content("state"))["photos"]

    def upload_file(self, path):
        """Return the photo's route."""
        result = json.loads(self.get_content("photos", method="POST", body=path.read_bytes(), name=path.name))
        return f"photos/{result['id']}"

    def restore_files(self, *paths):
        routes = list(map(self.upload_file, paths))
        wait_until(lambda: all(photo["state"] in ("done", "failed") for photo in self.list_photos()))
        return routes


@pytest.fixture
def library(request):
    """An indirect parameter selects the weights."""
    with open_library(Engine(open_network(getattr(request, "param", None)), "cpu")) as library:
        yield library


@pytest.fixture
def client(library, monkeypatch):
    """The client of a server in this process. Any connection to another address is blocked, and fails the test."""
    pytest.importorskip("starlette")
    pytest.importorskip("uvicorn")
    from adllie.ui.server import open_listener, run_server

    blocked_addresses, connect, getaddrinfo = [], socket.socket.connect, socket.getaddrinfo
    listener = open_listener(0)
    address = listener.getsockname()

    def check_address(target):
        if tuple(target[:2]) != address:
            blocked_addresses.append(target)
            raise OSError(f"the test blocks {target}")

    monkeypatch.setattr(socket.socket, "connect", lambda self, target: check_address(target) or connect(self, target))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kw: check_address(args) or getaddrinfo(*args, **kw))
    with listener, run_server(library, listener):
        yield Client(address[1])
    assert not blocked_addresses
