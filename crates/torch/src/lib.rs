//! What Firesteel knows of PyTorch.
