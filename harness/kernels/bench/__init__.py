"""`tokenrig bench kernels`: each kernel checked against float64 and timed against stock."""
