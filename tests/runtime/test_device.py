import pytest
import torch

from adllie_model.runtime.device import choose_device, find_cuda_mismatch

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def install_gpu(monkeypatch):
    def install(capability, architectures=CUDA_13):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return install


@pytest.mark.parametrize(
    ("capability", "architectures", "remedy"),
    [
        ((5, 2), CUDA_13, "cu126"),
        ((7, 0), CUDA_13, "cu126"),
        ((8, 9), CUDA_13, None),
        ((12, 0), ["sm_50", "sm_90a"], "update PyTorch"),
        ((12, 0), ["sm_50", "compute_90"], None),
        ((9, 4), ["gfx90a", "gfx942"], None),
    ],
)
def test_a_gpu_is_the_default_only_if_pytorch_has_kernels_for_it(install_gpu, capability, architectures, remedy):
    install_gpu(capability, architectures)
    assert choose_device().type == ("cpu" if remedy else "cuda")
    assert remedy in find_cuda_mismatch() if remedy else find_cuda_mismatch() is None


def test_training_uses_the_cpu_and_names_the_build_to_install(install_gpu, opt, run_pipeline, monkeypatch, caplog):
    install_gpu((6, 1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **options: None)  # Adam would open a stream
    assert any("parameters, on cpu" in line for line in run_pipeline(opt | {"num_gpu": "auto"}))
    assert caplog.text.count("no kernels for this GPU (sm_61): install its CUDA 12.6 build") == 1
