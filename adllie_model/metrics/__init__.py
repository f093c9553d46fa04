"""Image quality metrics, shared by `adllie evaluate`, validation and BasicSR's registry."""
