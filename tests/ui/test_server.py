"""The request guard in front of a real Gradio server, and the command."""

import contextlib
import http.client
import importlib.metadata
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
from unittest import mock
from urllib.parse import quote, urlsplit

import pytest

from adllie.ui import environment
from tests.conftest import ROOT
from tests.photos.conftest import get_error_lines
from tests.ui.conftest import write_noisy_photo

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gradio"), reason="needs the ui extra")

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


def send_request(port, path, body=None, headers=None):
    """Return the response, with its body as `content`."""
    with contextlib.closing(http.client.HTTPConnection(environment.HOST, port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        response.content = response.read()
    return response


def send_upload(port, content):
    body = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n%s\r\n--b--\r\n' % content
    return send_request(port, "/gradio_api/upload", body, {"Content-Type": "multipart/form-data; boundary=b"})


def send_event(port, route, data):
    body = json.dumps({"data": data, "fn_index": 0, "session_hash": "test"})
    return send_request(port, f"/gradio_api/{route}", body, {"Content-Type": "application/json"})


def get_file_status(port, path):
    return send_request(port, f"/gradio_api/file={quote(str(path))}").status


def test_only_the_pages_own_host_and_origin_are_accepted(server):
    own_host = f"127.0.0.1:{server.port}"
    for path, headers, expected_status in [
        ("/config", {"Origin": f"http://{own_host}", "Sec-Fetch-Site": "same-origin"}, 200),
        ("/config", {"Host": f"localhost:{server.port}"}, 200),
        ("/config", {"Host": f"other.invalid:{server.port}"}, 403),
        ("/config", {"Host": "localhost.invalid"}, 403),
        ("/config", {"Origin": "http://other.invalid"}, 403),
        ("/config", {"Origin": f"http://127.0.0.1:{server.port + 1}"}, 403),
        ("/config", {"Origin": "null"}, 403),
        ("/config", {"Sec-Fetch-Site": "same-site"}, 403),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ]:
        response = send_request(server.port, path, headers=headers)
        assert response.status == expected_status, headers
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]


def test_only_results_are_served(server, library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage = library.storage
    (result := storage.create_result_path("download", "夜 #1%.png")).write_text("result")
    assert get_file_status(server.port, result) == 200
    (upload,) = json.loads(send_upload(server.port, b"upload").content)
    for path in tmp_path / "secret.txt", storage.gradio_directory / "secret.txt":
        path.write_text("secret")
    for path in upload, "secret.txt", tmp_path / "secret.txt", storage.result_directory / "../secret.txt":
        assert get_file_status(server.port, path) == 404, path
    for path in "/gradio_api/info", "/gradio_api/runs", "/monitoring", "/openapi.json", "/assets/../config":
        assert send_request(server.port, path).status == 404, path
    assert send_request(server.port, "/gradio_api/component_server", "{}").status == 404


def test_no_url_or_other_file_is_opened_for_a_client(server, tmp_path, monkeypatch):
    fetch = mock.AsyncMock(side_effect=OSError("the test blocks this download"))
    monkeypatch.setattr("gradio.processing_utils.async_ssrf_protected_download", fetch)
    monkeypatch.setattr("gradio.routes.secure_url_stream_response", fetch)
    url = f"{server.url}config"
    assert get_file_status(server.port, url) == send_request(server.port, f"/gradio_api/proxy={url}").status == 404
    (upload,) = json.loads(send_upload(server.port, b"upload").content)
    for path, expected_status in (url, 403), (write_noisy_photo(tmp_path / "a.png"), 403), (upload, 200):
        file = {"path": str(path), "meta": {"_type": "gradio.FileData"}}
        assert send_event(server.port, "queue/join", [{"nested": [file]}, None]).status == expected_status
        assert (send_event(server.port, "run/predict", [file, None]).status == 403) == (expected_status == 403)
    fetch.assert_not_called()


def test_oversized_requests_are_refused_before_their_body_is_read(server, library):
    for path, headers, expected_status in [
        ("/gradio_api/upload", {"Content-Length": str(2 * 10**9 + 1)}, 413),
        ("/gradio_api/queue/join", {"Content-Length": str(10**6 + 1)}, 413),
        ("/gradio_api/upload", {"Transfer-Encoding": "chunked"}, 411),
    ]:
        assert send_request(server.port, path, b"", headers).status == expected_status
    assert send_request(server.port, "/gradio_api/queue/join", "[" * 10**5).status == 400
    library.storage.max_bytes = 1000
    assert [send_upload(server.port, bytes([index]) * 600).status for index in range(2)] == [200, 413]


def test_port_in_use_is_an_error_unless_it_is_the_default(capsys, monkeypatch):
    with socket.create_server((environment.HOST, 0)) as occupant:
        port = occupant.getsockname()[1]
        (line,) = get_error_lines(capsys, "ui", "--port", port)
        assert f"cannot listen on port {port}: it is in use" in line
        monkeypatch.setattr(environment, "DEFAULT_PORT", port)
        with environment.open_listener(None) as listener:
            assert listener.getsockname()[0] == "127.0.0.1" and listener.getsockname()[1] != port


@pytest.mark.parametrize("version", [importlib.metadata.PackageNotFoundError(), "5.49.1", "7.0.0"])
def test_missing_or_unsupported_gradio_is_one_line(capsys, monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", mock.Mock(side_effect=[version]))
    (line,) = get_error_lines(capsys, "ui", "--port", 0)
    assert "pip install 'gradio" in line


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_command_ignores_gradio_variables_and_cleans_up_on_a_signal(tmp_path, signal_number):
    for name in "temporary", "shared":
        (tmp_path / name).mkdir()
    (secret := tmp_path / "shared/secret.txt").write_text("secret")
    enabled_names = "SHARE", "SSR_MODE", "MCP_SERVER", "ANALYTICS_ENABLED", "VIBE_MODE", "RUN_HISTORY"
    variables = {f"GRADIO_{name}": "True" for name in enabled_names}
    variables |= {f"GRADIO_{name}": str(secret.parent) for name in ("ALLOWED_PATHS", "TEMP_DIR", "ROOT_PATH")}
    variables |= {"GRADIO_SERVER_NAME": "0.0.0.0", "TMPDIR": str(tmp_path / "temporary"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", SANDBOXED_MAIN, "ui", "--port", "0"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = urlsplit(process.stdout.readline().strip())
            assert url.hostname == "127.0.0.1"
            config = json.loads(send_request(url.port, "/config").content)
            assert config["root"] == f"http://{url.netloc}"
            assert not any(config[key] for key in ("analytics_enabled", "mcp_server", "vibe_mode"))
            assert get_file_status(url.port, secret) == 404
            (upload,) = json.loads(send_upload(url.port, b"upload").content)
            assert upload.startswith(str(tmp_path / "temporary/adllie-ui-"))
            (directory,) = (tmp_path / "temporary").glob("adllie-ui-*")
            assert directory.stat().st_mode & 0o777 == 0o700
            process.send_signal(signal_number)
            assert process.wait(60) == 128 + signal_number
        finally:
            process.kill()
    assert not directory.exists() and list(secret.parent.iterdir()) == [secret]
