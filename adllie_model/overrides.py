"""Temporarily overrides state that belongs to another library."""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any


@contextlib.contextmanager
def override_items(mapping: MutableMapping[str, Any], **items: Any) -> Iterator[None]:
    """Set `items` in a mapping, such as `os.environ` or `vars(module)`, and restore the previous entries on exit."""
    previous_items = {key: mapping[key] for key in items if key in mapping}
    mapping.update(items)
    try:
        yield
    finally:
        for key in items.keys() - previous_items.keys():
            mapping.pop(key, None)
        mapping.update(previous_items)
