import functools
import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from adllie.cli import models
from adllie_arch import SCI, load_network
from adllie_arch.errors import UserError
from adllie_arch.weights.published import PACKAGED_MODELS, PUBLISHED_WEIGHTS
from adllie_model.option_files import find_option_file


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    """Serve an SCI checkpoint on loopback as `sci-medium`."""
    path = tmp_path / "served.pt"
    torch.save(SCI().state_dict(), path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, digest = f"http://127.0.0.1:{server.server_port}/served.pt", hashlib.sha256(path.read_bytes()).hexdigest()
        entry = PUBLISHED_WEIGHTS["sci-medium"]._replace(source=url, sha256=digest)
        monkeypatch.setitem(PUBLISHED_WEIGHTS, "sci-medium", entry)
        yield path
        server.shutdown()


def test_named_weights_are_downloaded_once(served_file):
    expected = torch.load(served_file)
    torch.testing.assert_close(load_network("sci-medium").state_dict(), expected)
    served_file.unlink()
    torch.testing.assert_close(load_network("sci-medium").state_dict(), expected)


def test_failed_download_is_not_cached(served_file, tmp_path):
    served_file.write_bytes(b"other content")
    with pytest.raises(UserError, match=r"cannot download sci-medium.*hash"):
        load_network("sci-medium")
    served_file.unlink()
    with pytest.raises(UserError, match=r"cannot download sci-medium.*404"):
        load_network("sci-medium")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", PACKAGED_MODELS)
def test_packaged_model_is_the_network_of_its_recipe(name):
    model = PACKAGED_MODELS[name]
    assert type(load_network(name)).__name__ == model.network
    assert f"type: {model.network}\n" in find_option_file(model.recipe).read_text()


def test_models_command_lists_sources_and_marks_untried_weights(capsys):
    models.run(None)
    output = capsys.readouterr().out
    assert all(name in output and entry.source in output for name, entry in PUBLISHED_WEIGHTS.items())
    assert output.count("not tried") == sum(entry.reproduced_psnr is None for entry in PUBLISHED_WEIGHTS.values())
