"""tokenrig: an MLPerf Inference harness for LLMs."""

__version__ = "0.1.0"
