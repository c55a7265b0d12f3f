"""MLPerf's limits, thresholds and early stopping."""
