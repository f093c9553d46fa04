"""Trains and scores rows of options over several seeds, and compares them: sweeps, reports and the paper."""
