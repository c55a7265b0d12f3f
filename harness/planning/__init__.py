"""Models of memory and time that need no GPU."""
