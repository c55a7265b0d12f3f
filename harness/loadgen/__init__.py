"""LoadGen, its settings and the SUT, in a supervised child process."""
