import pytest
from basicsr.utils.registry import METRIC_REGISTRY

from adllie_model.metrics.registry import METRIC_TYPES, build_metrics, get_metric_options
from adllie_model.plugin.metrics import build_metric


@pytest.mark.parametrize("type_name", METRIC_TYPES)
def test_every_type_is_in_basicsr_registry(type_name):
    assert METRIC_REGISTRY.get(type_name).__module__.startswith("basicsr.") == METRIC_TYPES[type_name].in_basicsr


@pytest.mark.parametrize("name", ["psnr", "psnr_y", "ssim", "ssim_rgb", "ssim_y", "niqe"])
def test_short_name_and_option_block_build_equal_metrics(name):
    assert build_metric(get_metric_options(name), name) == build_metrics([name], {})[name]
