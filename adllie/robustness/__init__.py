"""Scores networks under attacks of increasing strength."""
