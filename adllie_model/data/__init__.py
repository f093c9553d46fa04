"""Data roots, the pairing of inputs with references, LMDB conversion, and the dataset. None of it imports BasicSR."""
