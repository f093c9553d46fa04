"""Checks of the Triton kernels against their definitions in float64. Without a GPU they need TRITON_INTERPRET=1."""

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from adllie_model.runtime.kernels import definitions, dense, depthwise, spectrum

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
seeded = settings(derandomize=True, deadline=None, max_examples=12, database=None, phases=[Phase.generate])
layouts = st.sampled_from(["channels_last", "planar", "sliced"])


def create_map(batch, channels, height, width, layout="channels_last"):
    """A sliced map lies between NaNs, which show any read outside it."""
    values = torch.randn(batch, channels, height, width, device=DEVICE)
    if layout == "sliced":
        storage = torch.full((batch, height + 1, width + 1, channels + 4), torch.nan, device=DEVICE)
        return storage.permute(0, 3, 1, 2)[:, 4:, 1:, 1:].copy_(values)
    return values if layout == "planar" else values.contiguous(memory_format=torch.channels_last)


def assert_matches_definition(operator, *arguments):
    expected = getattr(definitions, operator._opname)(*tree_map_only(torch.Tensor, torch.Tensor.double, arguments))
    for actual, reference in zip(tree_leaves(operator(*arguments)), tree_leaves(expected), strict=True):
        tolerance = 1e-5 * reference.abs().max().item() if reference.numel() else 0
        torch.testing.assert_close(actual.double(), reference.double(), rtol=0, atol=tolerance)


@seeded
@given(
    channels=st.tuples(st.sampled_from([1, 3, 8, 20]), st.sampled_from([3, 16, 70])),
    window=st.sampled_from([(1, 1, 0), (3, 1, 1), (3, 1, 0), (3, 2, 1), (4, 2, 1), (5, 1, 2)]),
    sides=st.tuples(st.integers(5, 10), st.integers(5, 20)),
    layout=st.tuples(layouts, layouts, layouts),
    slope=st.sampled_from([1.0, 0.0, 0.1]),
)
def check_dense(channels, window, sides, layout, slope):
    (inputs, outputs), (size, stride, padding), planar = channels, window, layout[1] == "planar"
    x, weight = create_map(2, inputs, *sides, layout[0]), create_map(outputs, inputs, size, size, layout[2])
    dy = create_map(*torch.conv2d(x, weight, None, stride, padding).shape, layout[1])
    bias = torch.randn(outputs, device=DEVICE)
    assert_matches_definition(dense.convolve_dense, x, weight, bias, stride, padding, False, slope, None, planar)
    assert_matches_definition(dense.differentiate_dense_weight, x, dy, *window, slope != 1)
    if stride == 1:
        signs = None if slope == 1 else x
        assert_matches_definition(dense.convolve_dense, dy, weight, None, 1, padding, True, slope, signs, planar)


@settings(seeded, max_examples=5)
@given(
    shape=st.tuples(st.integers(1, 2), st.sampled_from([7, 12, 40]), st.integers(1, 19), st.integers(1, 21)),
    size=st.sampled_from([3, 5]),
    layout=st.tuples(layouts, layouts),
)
def check_depthwise(shape, size, layout):
    x, dy = (create_map(*shape, one) for one in layout)
    weight, bias = create_map(shape[1], 1, size, size), torch.randn(shape[1], device=DEVICE)
    assert_matches_definition(depthwise.convolve_depthwise, x, weight, bias)
    assert_matches_definition(depthwise.differentiate_depthwise, x, dy, weight)


def check_product():
    left, right = torch.randn(2, 700, 5, device=DEVICE).mT, torch.randn(2, 700, 33, device=DEVICE)
    assert_matches_definition(dense.multiply_split_k, left, right)
    assert_matches_definition(dense.multiply_split_k, right[1].T, left[1].contiguous().T)


@seeded
@given(height=st.integers(1, 40), width=st.integers(1, 40), layout=st.tuples(layouts, layouts))
def check_spectrum(height, width, layout):
    real, imag = (create_map(2, 3, height, width // 2 + 1, one) for one in layout)
    assert_matches_definition(spectrum.invert_spectrum, real, imag, width)
