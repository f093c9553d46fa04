"""The decoder and encoder of each file format, which `photo` imports on first use."""
