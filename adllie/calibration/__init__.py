"""Measures the k and sigma of Eq. 2 in a camera's files, for a `CameraProfile`."""
