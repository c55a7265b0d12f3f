"""Errors, findings, files and the console. Nothing here knows of MLPerf."""
