"""Scores images, and validates networks."""
