"""Validates option blocks against constructor signatures, and parses KEY=VALUE assignments.

`where` is always the dotted path of a block or key in the option file, for use in error messages.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError

from adllie_arch.errors import UserError, suggest_alternative
from adllie_model.yaml_loading import TEXT_KEY_PATTERN, load_yaml

T = TypeVar("T")


def _validate_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("write the smaller bound first")
    return bounds


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(_validate_order)]

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_STRING_KEY_PATTERN = re.compile(
    rf"{TEXT_KEY_PATTERN.pattern}|path|weights|sites|freeze|bottleneck|.*_root|keep_best|wandb"
)
_YAML_VALUE_PATTERN = re.compile(r"""[\w.+-]*|([\[{"']|!!).*""", re.DOTALL)


def convert_numeric_strings(value: Any) -> Any:
    """Convert the numbers that YAML 1.1 and --force_yml leave as strings, such as 1e-4, 1e3 and -1."""
    if isinstance(value, Mapping):
        return {
            key: item if _STRING_KEY_PATTERN.fullmatch(str(key)) else convert_numeric_strings(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [convert_numeric_strings(item) for item in value]
    if isinstance(value, str) and _NUMBER_PATTERN.fullmatch(value):
        return int(float(value)) if float(value).is_integer() else float(value)
    return value


def _parse_value(key: str, text: str) -> Any:
    if text.lower() in ("none", "null", "~", ""):
        return None
    if TEXT_KEY_PATTERN.fullmatch(key) or text == "-" or not _YAML_VALUE_PATTERN.fullmatch(text):
        return text
    value = load_yaml(text, f"the value of {key}")
    if text.startswith("["):  # BasicSR reads a list as Python, so it may contain None and tuples
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
    return convert_numeric_strings({key: value})[key]


def parse_assignment(text: str, parse_value: Callable[[str], Any] | None = None) -> tuple[str, Any]:
    """Split KEY=VALUE at the first `=`. KEY may be a path such as `train:optim_g:lr`.

    Without `parse_value`, VALUE is read as in an option file, except that `none` is None and text needs no quotes.
    """
    key, separator, value_text = (part.strip() for part in text.partition("="))
    if not key or not separator:
        raise UserError(f"'{text}' is not of the form KEY=VALUE")
    if parse_value is not None:
        return key, parse_value(value_text)
    try:
        return key, _parse_value(key.rpartition(":")[2].strip(), value_text)
    except UserError as error:
        raise UserError(f"'{text}' is not of the form KEY=VALUE: {error}") from None


def is_adllie_component(factory: Any) -> bool:
    """Return True if a function or class is defined in adllie, or derives from a class that is."""
    packages = ("adllie_arch.", "adllie_model.")
    return any(getattr(base, "__module__", "").startswith(packages) for base in getattr(factory, "__mro__", [factory]))


@functools.cache
def _build_adapter(annotation: Any) -> TypeAdapter:
    """Cached, as building takes a millisecond, and a run validates hundreds of values."""
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))


def validate_value(annotation: Any, value: Any, where: str) -> Any:
    """Validate `value` and return it converted to the annotated type."""
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return build_from_options(annotation, value, where)
    try:
        result = _build_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{where} cannot be {value!r}: {error.errors()[0]['msg']}") from None
    if value is True and type(result) in (int, float):  # pydantic would read `grad_clip: true` as 1
        raise UserError(f"{where} cannot be true: write a number")
    return result


def parse_block(options: Any, where: str) -> dict[str, Any]:
    """Return a copy of an option block with its numbers converted. None, written `~`, is an empty block."""
    if options is not None and not isinstance(options, Mapping):
        raise UserError(f"{where} cannot be {options!r}: write a block of keys")
    return convert_numeric_strings(options or {})


def reject_unknown_keys(keys: Iterable[Any], known_keys: Collection[str], where: str) -> None:
    """Raise UserError for the first key that is not in `known_keys`."""
    for key in keys:
        if key not in known_keys:
            raise UserError(f"{where}.{key} is not a known key: {suggest_alternative(str(key), known_keys)}")


def look_up_entry(name: Any, entries: Mapping[str, T], where: str) -> T:
    """Return `entries[name]`, or raise UserError with the closest valid name."""
    if str(name) not in entries:
        raise UserError(f"{where} cannot be '{name}': {suggest_alternative(str(name), entries)}")
    return entries[str(name)]


def validate_keywords(
    factory: Callable[..., Any], options: Any, where: str, provided: Collection[str] = ()
) -> dict[str, Any]:
    """Return a block's entries as validated keyword arguments of `factory`, except those in `provided`."""
    keywords = parse_block(options, where)
    signature = inspect.signature(factory).parameters.values()
    parameters = {
        parameter.name: parameter
        for parameter in signature
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name not in provided
    }
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature):
        reject_unknown_keys(keywords, parameters, where)
    for key, value in keywords.items():
        if (
            key in parameters
            and is_adllie_component(factory)
            and parameters[key].annotation is not inspect.Parameter.empty
        ):
            keywords[key] = validate_value(parameters[key].annotation, value, f"{where}.{key}")
        elif key == "loss_weight" and key in parameters and isinstance(parameters[key].default, float):
            keywords[key] = validate_value(float, value, f"{where}.{key}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in keywords:
            raise UserError(f"{where}.{name} is missing: add it")
    return keywords


def build_from_options(factory: Callable[..., T], options: Any, where: str, **fixed_arguments: Any) -> T:
    """Call `factory` with a block's entries and `fixed_arguments`. A UserError is prefixed with `where`."""
    keywords = validate_keywords(factory, options, where, fixed_arguments)
    try:
        return factory(**keywords, **fixed_arguments)
    except UserError as error:
        raise UserError(str(error) if str(error).startswith(where) else f"{where}: {error}") from error.__cause__


def build_by_type(factories: Mapping[str, Callable[..., T]], options: Any, where: str, **fixed_arguments: Any) -> T:
    """Call the entry of `factories` that the block's `type` selects, as `build_from_options` does."""
    options = parse_block(options, where)
    factory = look_up_entry(options.pop("type", None), factories, f"{where}.type")
    return build_from_options(factory, options, where, **fixed_arguments)
