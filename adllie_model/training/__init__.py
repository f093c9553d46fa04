"""The training step and its components. They take typed configs, and never import BasicSR."""
