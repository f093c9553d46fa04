"""Maps type names to network constructors. Option files and checkpoints are both built through it."""

import importlib.metadata
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from adllie_arch.backbone import Backbone
from adllie_arch.defence.defend import Defended, as_backbone
from adllie_arch.errors import UserError, summarize_error
from adllie_arch.networks import NETWORKS
from adllie_arch.spandrel_networks import SPANDREL_TYPE, build_spandrel_network
from adllie_arch.user_modules import list_imported_modules, read_imported_sources

NetworkFactory = Callable[..., nn.Module]
NetworkFactories = Mapping[str, NetworkFactory]
FactoryT = TypeVar("FactoryT", bound=NetworkFactory)

ENTRY_POINT_GROUP = "adllie.networks"
_BUILT_IN_FACTORIES: dict[str, NetworkFactory] = {
    **NETWORKS,
    "Defended": Defended,
    SPANDREL_TYPE: build_spandrel_network,
}
_user_factories: dict[str, NetworkFactory] = {}
_sources: list[Callable[[], NetworkFactories]] = []
_has_loaded_entry_points = False


class UnregisteredNetworkError(UserError):
    """A network block's `type` is not in the registry."""


def register_network(factory: FactoryT, name: str | None = None) -> FactoryT:
    """Register a class or function that returns an RGB-to-RGB module, under `name` or its own. Usable as a decorator.

    Registering a name again replaces the earlier entry. Built-in names cannot be replaced.
    """
    name = name or factory.__name__
    if name in _BUILT_IN_FACTORIES:
        raise UserError(f"'{name}' is a built-in network type: pass another name to register_network")
    _user_factories[name] = factory
    return factory


def add_network_source(source: Callable[[], NetworkFactories]) -> None:
    """Search another registry, such as BasicSR's, for names that this one lacks. `source` is called at each lookup."""
    _sources.append(source)


def _load_entry_points() -> None:
    """Load all of them at the first lookup, so that no checkpoint's content decides what is imported."""
    global _has_loaded_entry_points
    if _has_loaded_entry_points:
        return
    _has_loaded_entry_points = True  # set first, as a module may build a network while it is imported
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            if callable(target := entry_point.load()) and entry_point.name not in _user_factories:
                register_network(target, entry_point.name)
        except Exception as error:  # one broken package must not disable the other networks
            warnings.warn(f"cannot load the entry point {entry_point.value}: {summarize_error(error)}", stacklevel=1)


def get_user_factories() -> dict[str, NetworkFactory]:
    """Return the constructors that `register_network` and entry points have added, by type name."""
    _load_entry_points()
    return dict(_user_factories)


def read_user_sources() -> list[dict[str, str]]:
    """Return the source files of the imported modules and the entry points, which define the user's networks."""
    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return read_imported_sources([*list_imported_modules(), *sorted(point.module for point in entry_points)])


def get_network_factories() -> dict[str, NetworkFactory]:
    """Return every constructor by type name: built-in ones first, then registered ones, then those of the sources."""
    factories = _BUILT_IN_FACTORIES | get_user_factories()
    for source in _sources:
        factories |= {name: factory for name, factory in source().items() if name not in factories}
    return factories


def _build_module(config: Any, factories: NetworkFactories) -> nn.Module:
    if not isinstance(config, Mapping):
        raise UserError(f"a network must be a mapping with a type, got {config!r}")
    options = dict(config)
    name = str(options.pop("type", None))
    if name not in factories:
        raise UnregisteredNetworkError(
            f"network type '{name}' is not registered: pass --import with the module that calls "
            "adllie_arch.register_network on it or, in Python, import that module (or basicsr) first"
        )
    factory = factories[name]
    is_attribute = "main_output" in options and "main_output" not in inspect.signature(factory).parameters
    main_output = options.pop("main_output") if is_attribute else None
    if factory is Defended:
        options["network"] = _build_module(options.get("network"), factories)
        options |= {"output": main_output} if is_attribute else {}
        return factory(**options)
    module = factory(**options)
    if is_attribute:
        if isinstance(module, Backbone):
            raise UserError(f"{name} selects its own result: omit main_output")
        vars(module)["main_output"] = main_output
    return module


def build_network(config: Mapping[str, Any], factories: NetworkFactories | None = None) -> Backbone:
    """Build the network that `config` describes: a `type`, and the keywords of that type's constructor.

    The `network` of a `Defended` is such a mapping too. A module that is not a `Backbone` is wrapped in one,
    and `main_output` selects its result.
    `type` is only looked up, in `factories` or else in the registry: nothing is imported.
    """
    return as_backbone(_build_module(config, get_network_factories() if factories is None else factories))
