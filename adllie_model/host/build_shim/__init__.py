"""Put this directory on PYTHONPATH to build BasicSR on Python 3.13 or later, as docs/install.md shows."""
