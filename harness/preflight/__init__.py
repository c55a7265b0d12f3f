"""Checks of the checkpoint, dataset, engine settings and host. They load no weights. And the host's tuning."""
