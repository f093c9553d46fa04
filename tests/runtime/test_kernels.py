import pytest
import torch

from tests.arch.test_scan import needs_triton, run_python

pytestmark = needs_triton


def test_kernels_match_their_definitions():
    checks = "check_dense(); check_depthwise(); check_product(); check_spectrum()"
    code = f"from tests.runtime.kernel_checks import *; torch.manual_seed(0); {checks}"
    run_python(code, TRITON_INTERPRET=str(int(not torch.cuda.is_available())))


@pytest.mark.slow
def test_kernels_compile_for_an_h100(tmp_path):
    code = "from tests.runtime.compile_for_sm90 import check_compiled_kernels; check_compiled_kernels()"
    run_python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
