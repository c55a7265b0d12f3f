"""Triton kernels on plain tensors."""
