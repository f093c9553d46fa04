import pytest
import skimage.data
import torch

from adllie_model.metrics import learned


@pytest.fixture(scope="session")
def photo():
    return torch.from_numpy(skimage.data.astronaut()[40:240, 100:320]).permute(2, 0, 1)


@pytest.fixture(scope="session")
def degraded(photo):
    """`photo`, darkened, shifted and with deterministic noise."""
    noise = (torch.arange(photo.numel()) ** 2 % 41).reshape(photo.shape)
    return (photo.roll(2, 2) // 2 + noise).to(torch.uint8)


@pytest.fixture
def small_inception(monkeypatch):
    """Replace FID's features with the mean colour."""

    class MeanColour(torch.nn.Module):
        def forward(self, batch):
            return [batch.mean((2, 3), keepdim=True)]

    monkeypatch.setattr(learned, "_load_inception", lambda weights: MeanColour())
