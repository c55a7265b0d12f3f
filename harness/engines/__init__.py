"""Inference engines, behind the protocol in `protocol.py`."""
