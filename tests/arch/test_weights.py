from pathlib import Path

import huggingface_hub
import pytest
import torch

from adllie_arch import load_network, weights
from adllie_arch.errors import UserError
from tests.arch.fill import make_dark_batch


@pytest.fixture(autouse=True)
def clear_download_cache():
    yield
    weights._download_hub_file.cache_clear()


def test_model_names_match_the_packaged_files():
    assert {path.stem for path in Path(weights.__file__).parent.glob("*.pth")} == set(weights.MODEL_NAMES)


@torch.no_grad()
def test_packaged_fourllie_brightens_a_dark_image():
    image = make_dark_batch(1, 32, 32)
    assert 2 * image.mean() < load_network("fourllie-plus-lolv1")(image).mean() < 0.8


@pytest.mark.parametrize(("name", "revision"), [("hf:me/nets/v1/a.pth", None), ("hf:me/nets@1a2b/v1/a.pth", "1a2b")])
def test_hub_name_is_downloaded_once(monkeypatch, name, revision):
    calls = []

    def download_file(*arguments, revision):
        calls.append((*arguments, revision))
        return str(weights.get_packaged_path("lol"))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    for _ in range(2):
        torch.testing.assert_close(load_network(name).state_dict(), load_network("lol").state_dict())
    assert calls == [("me/nets", "v1/a.pth", revision)]


@pytest.mark.parametrize("name", ["hf:", "hf:me/nets", "hf:me/nets/../a.pth", "hf://me/nets/a.pth"])
def test_malformed_hub_name_is_reported(name):
    with pytest.raises(UserError, match="write hf:OWNER/REPO/FILE"):
        load_network(name)


def test_failed_download_is_reported(monkeypatch):
    def download_file(*arguments, revision):
        raise ConnectionError("several\nlines")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    with pytest.raises(UserError, match=r"^cannot download hf:me/nets/a.pth \(ConnectionError\)[^\n]*$"):
        load_network("hf:me/nets/a.pth")
