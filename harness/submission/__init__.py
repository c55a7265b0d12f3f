"""Run every required test, and write the submission tree."""
