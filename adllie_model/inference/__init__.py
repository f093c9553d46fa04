"""The inference engine. `Accelerated` is imported on first use, as it loads pydantic and Dynamo."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adllie_model.inference.accelerated import Accelerated

__all__ = ["Accelerated"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        from adllie_model.inference import accelerated

        return getattr(accelerated, name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
