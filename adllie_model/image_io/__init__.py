"""Image reading and writing for photos, scoring and data sets.

`photo.read_photo` returns pixels with their metadata, and `images` returns the upright sRGB array of the same file.
Both use the decoders in `formats`.
"""
