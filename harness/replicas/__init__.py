"""Engine processes: their loop, their launch, and which of them gets each sample."""
