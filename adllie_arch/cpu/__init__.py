"""Keeps the intermediate tensors of CPU inference in the cache. In any other mode, these are plain calls."""
