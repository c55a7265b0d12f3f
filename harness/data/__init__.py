"""Datasets, checkpoints and the prompts made from them."""
