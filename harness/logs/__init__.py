"""Readers of LoadGen's logs, and verdicts on them."""
