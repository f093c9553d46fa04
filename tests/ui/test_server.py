"""The requests that the server refuses, and the command."""

import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.conftest import ROOT
from tests.photos.conftest import get_error_lines
from tests.ui.conftest import Client, wait_until, write_noisy_photo

server = pytest.importorskip("adllie.ui.server", exc_type=ModuleNotFoundError)

# Runs the command, and exits with status 99 instead of making any connection or listening on another interface.
SANDBOXED_MAIN = """
import os, sys
def check_event(event, arguments):
    is_outbound = event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
    if is_outbound or (event == "socket.bind" and arguments[1][0] not in ("127.0.0.1", "::1")):
        print(event, arguments, file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(check_event)
from adllie.cli import main
main()
"""


def test_only_the_pages_own_host_and_origin_are_accepted(client):
    for headers, expected_status in [
        ({"Origin": f"http://127.0.0.1:{client.port}"}, 200),
        ({"Host": f"localhost:{client.port}"}, 200),
        ({"Host": f"other.invalid:{client.port}"}, 403),
        ({"Host": "localhost.invalid"}, 403),
        ({"Origin": "http://other.invalid"}, 403),
        ({"Origin": f"http://127.0.0.1:{client.port + 1}"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Owner": ""}, 403),
    ]:
        response = client.send_request("state", headers=headers)
        assert response.status == expected_status, headers
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]
        assert response.headers["Cache-Control"] == "no-store"


def test_only_the_pages_own_files_are_served(library, client, tmp_path):
    client.restore_files(write_noisy_photo(tmp_path / "a.png"))
    (upload,) = library.directory.rglob("a.png")
    assert [client.send_request(route).status for route in ("page.js", "../server.py", upload)] == [200, 404, 404]


def test_invalid_uploads_are_refused_before_their_body_is_read(library, client):
    for name, headers, message in [
        ("a.png", {"Content-Length": str(2 * 10**9 + 1)}, "the limit is 2 GB"),
        ("a.png", {"Transfer-Encoding": "chunked"}, "needs a Content-Length"),
        ("clip.MOV", {"Content-Length": "1000"}, "run `adllie enhance VIDEO"),
        *((name, {"Content-Length": "1000"}, "is not a file name") for name in ("", "..", "../a.png")),
    ]:
        assert message in client.send_request("photos", "POST", b"", headers, name=name).content.decode()
    assert not list(library.directory.iterdir())


def test_interrupted_upload_leaves_no_file(library, client):
    with socket.create_connection(("127.0.0.1", client.port)) as connection:
        connection.sendall(b"POST /photos?name=a.png HTTP/1.1\r\nHost: localhost\r\nX-Owner: owner\r\n")
        connection.sendall(b"Content-Length: 1000\r\n\r\npart")
        wait_until(lambda: list(library.directory.iterdir()))
    wait_until(lambda: not list(library.directory.iterdir()))
    assert not client.list_photos()


@pytest.mark.parametrize("value", ["6", "nan", "text"])
def test_invalid_control_is_a_one_line_error(client, tmp_path, value):
    (route,) = client.restore_files(write_noisy_photo(tmp_path / "a.png"))
    response = client.send_request(f"{route}/preview", exposure=value)
    assert response.status == 400 and b"must be a number" in response.content


def test_port_in_use_is_an_error_unless_it_is_the_default(capsys, monkeypatch):
    with socket.create_server((server.HOST, 0)) as occupant:
        port = occupant.getsockname()[1]
        (line,) = get_error_lines(capsys, "ui", "--port", port)
        assert f"cannot listen on port {port}: it is in use" in line
        monkeypatch.setattr(server, "DEFAULT_PORT", port)
        with server.open_listener(None) as listener:
            assert listener.getsockname()[0] == "127.0.0.1" and listener.getsockname()[1] != port


def test_missing_extra_is_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    (line,) = get_error_lines(capsys, "ui", "--port", 0)
    assert "pip install" in line and "uvicorn" in line


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_command_makes_no_connection_and_cleans_up_on_a_signal(tmp_path, signal_number):
    variables = {"TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", SANDBOXED_MAIN, "ui", "--port", "0"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = urlsplit(process.stdout.readline().strip())
            assert url.hostname == "127.0.0.1"
            Client(url.port).restore_files(write_noisy_photo(tmp_path / "a.png"))
            (directory,) = tmp_path.glob("adllie-ui-*")
            assert directory.stat().st_mode & 0o777 == 0o700 and list(directory.rglob("a.png"))
            process.send_signal(signal_number)
            assert process.wait(60) == 128 + signal_number
        finally:
            process.kill()
    assert not directory.exists()
