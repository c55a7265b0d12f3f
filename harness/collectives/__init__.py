"""`bench collectives`: time the installed libraries' collectives, one process a rank."""
