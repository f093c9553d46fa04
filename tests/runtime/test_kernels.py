import pytest
import torch

from tests.arch.test_scan import needs_triton, run_python

pytestmark = needs_triton


@pytest.mark.parametrize("check", ["check_dense", "check_depthwise", "check_product", "check_spectrum"])
def test_kernel_matches_its_definition(check):
    code = f"from tests.runtime.kernel_checks import *; torch.manual_seed(0); {check}()"
    run_python(code, TRITON_INTERPRET=str(int(not torch.cuda.is_available())))


def test_kernels_compile_for_an_h100(tmp_path):
    code = "from tests.runtime.compile_for_sm90 import check_compiled_kernels; check_compiled_kernels()"
    run_python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
