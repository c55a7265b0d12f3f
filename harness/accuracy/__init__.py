"""Answers from an accuracy log, and their scores."""
