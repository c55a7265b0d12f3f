"""One test from settings to a judged folder; the base of every longer flow."""
