"""Our model, attention backend and scheduler inside vLLM, and how they get there."""
