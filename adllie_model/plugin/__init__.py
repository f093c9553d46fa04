"""Adapters for BasicSR: its model classes, and the conversion of its `opt` dictionary into typed configs."""

# Imported first, because importing BasicSR registers this package's modules, and none may be partially imported then.
import basicsr  # noqa: F401
