"""Compiles a backward pass whose forward ran eagerly, or in several graphs."""

from firesteel.compiled_autograd._engine import enable

__all__ = ["enable"]
