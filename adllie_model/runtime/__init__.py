"""Compiling and tuning for a GPU."""
