"""Triton kernels, a scheduler, and the plugin that installs them in stock vLLM."""
