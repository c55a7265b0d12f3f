"""Quark quantization: recipes, calibration and export."""
