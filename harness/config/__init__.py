"""Settings: frozen, strict models and their one order of precedence."""
