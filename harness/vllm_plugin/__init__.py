"""All that touches vLLM's internals: our model, attention backend and scheduler, and their installation."""
