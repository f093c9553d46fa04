"""Enhances photo files and arrays through the inference engine. Imports neither BasicSR nor other slow modules."""
