"""Exports a network and any tone mapping to ONNX, with dynamic batch size, height and width, or for one shape."""

import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adllie_arch.backbone import Backbone
from adllie_arch.errors import UserError, require_extra, summarize_error
from adllie_arch.tone_mapping import tone_map
from adllie_model.inference.engine import Engine
from adllie_model.inference.onnx_branches import DecisionRecorder, check_size_branches
from adllie_model.inference.onnx_fourier import MatrixFourier

Size = tuple[int, int]  # height, width
MAX_SIDE = 4096  # of a fixed size: a Fourier transform's matrices grow with its square
OPSET = 17
_AXES = {0: "batch", 2: "height", 3: "width"}
CHECKED_SHAPES = ((1, 3, 96, 128), (2, 3, 75, 50), (1, 3, 3, 21), (1, 3, 1, 1))
TOLERANCE = 1e-3  # a quarter of an 8-bit level
# Rounding moves a few of an image's millions of bins across the phase's branch cut, as it does between two devices.
FOURIER_RMS_TOLERANCE = 0.01  # 40 dB


def _linspace(start: float, end: float, steps: int, **options: Any) -> Tensor:
    index = torch.arange(steps, **options)
    return start + (end - start) * index / index.max().clamp(min=1)


def _unflatten(tensor: Tensor, axis: int, sizes: tuple[int, ...]) -> Tensor:
    return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis:][1:])


def _tensor_split(tensor: Tensor, indices: Any, dim: int = 0) -> Sequence[Tensor]:
    if not isinstance(indices, list):
        return tensor.tensor_split(indices, dim)
    bounds = [0, *indices, tensor.shape[dim]]
    return [tensor.narrow(dim, start, stop - start) for start, stop in itertools.pairwise(bounds)]


def _conv2d(features: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    return torch.conv2d(features, weight.reshape([int(side) for side in weight.shape]), *args, **options)


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-2, -1),  # type: ignore[attr-defined]  # unknown to the exporter
    torch.linspace: _linspace,  # the exported form divides by zero for one step
    Tensor.unflatten: _unflatten,  # the exported form has a static shape
    Tensor.tensor_split: _tensor_split,  # the exported form has an unknown rank
    torch.vdot: torch.dot,  # unknown to the exporter; spectral normalization calls it
    torch.conv2d: _conv2d,  # the exporter requires a static shape for a computed kernel
}


class _OnnxFunctionMode(TorchFunctionMode):
    def __init__(self, is_fixed_size: bool) -> None:
        super().__init__()
        self.replacements = dict(_REPLACEMENTS)
        if is_fixed_size:  # traced sizes would multiply the graph's nodes
            self.replacements |= MatrixFourier().get_replacements()
            self.replacements[Tensor.shape.__get__] = lambda tensor: torch.Size(map(int, tensor.shape))  # type: ignore[attr-defined]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replacements.get(function, function)(*args, **kwargs or {})


def _finish_image(network: Backbone, result: Tensor) -> Tensor:
    return tone_map(result) if network.needs_tone_mapping else result.clamp(0, 1)


class _ClampingWrapper(nn.Module):
    def __init__(self, network: Backbone) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return _finish_image(self.network, self.network(image))


class _PaddingWrapper(nn.Module):
    """Pads by indexing. `Backbone.pad` branches on the size, and tracing would record only one branch."""

    def __init__(self, network: Backbone, is_fixed_size: bool, recorder: DecisionRecorder) -> None:
        super().__init__()
        self.network, self.is_fixed_size, self.recorder = network, is_fixed_size, recorder

    def forward(self, image: Tensor) -> Tensor:
        torch._C._jit_set_onnx_log_enabled(False)  # the exporter enables it, and a failure would print the whole graph
        conditioning = self.network.compute_conditioning(image)
        multiple, sides = self.network.size_multiple, image.shape[2:]
        padded_sides = [(side + multiple - 1) // multiple * multiple for side in sides]  # tensors, under the tracer
        indices = [torch.arange(torch.clamp(side, min=self.network.min_size)) for side in padded_sides]  # type: ignore[call-overload]
        mirrored = [torch.minimum(index, 2 * side - 2 - index) for index, side in zip(indices, sides, strict=True)]
        can_reflect = torch.cat(mirrored).min() >= 0
        for axis, index, mirror, side in zip((2, 3), indices, mirrored, sides, strict=True):
            image = image.index_select(axis, torch.where(can_reflect, mirror, index.clamp(max=side - 1)))
        self.recorder.pixel_tensors[image] = True
        with _OnnxFunctionMode(self.is_fixed_size), self.recorder:
            result = self.network(image, **conditioning)
            result = result.index_select(2, torch.arange(sides[0])).index_select(3, torch.arange(sides[1]))
            return _finish_image(self.network, result)


def _check_operators(engine: Engine, size: Size | None) -> list[str]:
    """Raise UserError if a forward pass calls an operator that cannot be exported. Return the names of its FFTs."""
    with DecisionRecorder() as recorder:
        engine.run_image(torch.full((3, 32, 32), 0.1))
    names = recorder.function_names
    subject = f"{_get_network_name(engine.network)} cannot be exported"
    if any("selective_scan" in name for name in names):
        raise UserError(f"{subject}, as ONNX has no operator for its selective scan: use another network")
    fft_names = [name for name in names if "fft" in name]
    if fft_names and size is None:
        raise UserError(f"{subject} for any size, as it has Fourier transforms: pass --size HxW")
    return fft_names


def _get_network_name(network: Backbone) -> str:
    return type(network.network if network.is_third_party else network).__name__


def _trace_network(network: Backbone, size: Size | None) -> bytes:
    file, recorder = io.BytesIO(), DecisionRecorder()
    torch.onnx.export(
        _PaddingWrapper(network, size is not None, recorder).eval(),
        (torch.rand(1, 3, *size) if size else torch.rand(2, 3, 107, 149),),
        file,  # type: ignore[arg-type]
        input_names=["image"],
        output_names=["enhanced"],
        dynamic_axes=None if size else {"image": _AXES, "enhanced": _AXES},
        opset_version=OPSET,
        dynamo=False,  # symbolic shapes take twenty times as long as tracing
    )
    if recorder.decisions and size is None:
        check_size_branches(network, CHECKED_SHAPES)
    return file.getvalue()


def _clear_annotations(message: Any) -> None:
    """Remove the exporter's stack traces, which have local paths, from a protobuf message and all that it contains."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _clear_annotations(child)


def _export_complex_network(network: Backbone, size: Size) -> bytes:
    """The tracer has no complex tensors, so a network that calls `torch.fft` needs the slower exporter."""
    require_extra("onnxscript", "exporting a network that calls torch.fft")
    program = torch.onnx.export(
        _ClampingWrapper(network).eval(),
        (torch.rand(1, 3, *size),),
        input_names=["image"],
        output_names=["enhanced"],
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    _clear_annotations(model := program.model_proto)
    return model.SerializeToString()


def _measure_differences(session: Any, engine: Engine, shapes: Iterable[tuple[int, ...]]) -> Tensor:
    generator, differences = torch.Generator().manual_seed(0), []
    for shape in shapes:
        batch = 0.2 * torch.rand(shape, generator=generator)
        (actual,) = session.run(None, {"image": batch.numpy()})
        expected = _finish_image(engine.network, torch.stack([engine.run_image(image) for image in batch]))
        differences.append((torch.from_numpy(actual) - expected).abs().flatten())
    return torch.cat(differences)


def export_network(network: Backbone, size: Size | None = None) -> tuple[bytes, float]:
    """Return the ONNX file, and the maximum difference between ONNX Runtime's results and the engine's.

    With `size`, the file takes only inputs of shape (1, 3, *size). Networks with Fourier transforms require it.
    """
    if size and not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise UserError(f"--size must have sides from 1 to {MAX_SIDE}, got {size[0]}x{size[1]}")
    engine, name = Engine(network, "cpu"), _get_network_name(network)
    fft_names = _check_operators(engine, size)
    require_extra("onnx", "exporting")
    onnxruntime = require_extra("onnxruntime", "exporting")
    remedy = "use it in PyTorch" if size else "pass --size HxW, or use it in PyTorch"
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only: its errors are raised too
    try:
        is_complex = any(name.startswith("fft_") for name in fft_names)
        # The tracer warns about each use of a size, which `DecisionRecorder` examines instead.
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            content = _export_complex_network(network, size) if size and is_complex else _trace_network(network, size)
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        differences = _measure_differences(session, engine, [(1, 3, *size)] if size else CHECKED_SHAPES)
    except UserError:
        raise
    except Exception as error:  # the errors of the exporter and of ONNX Runtime share no base class
        cause = summarize_error(error).partition("[Caused by")[0].strip()
        raise UserError(f"{name} cannot be exported ({cause}): {remedy}") from error
    difference = differences.square().mean().sqrt() if fft_names else differences.max()
    if not difference <= (tolerance := FOURIER_RMS_TOLERANCE if fft_names else TOLERANCE):
        raise UserError(f"ONNX Runtime differs from PyTorch by {difference:.2g}, over {tolerance}: {remedy}")
    return content, differences.max().item()
