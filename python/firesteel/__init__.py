"""A compiler for PyTorch programs."""
