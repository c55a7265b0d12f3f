# Offline: LoadGen issues every sample at once, and the score is tokens a second.
warmup:
  # The rate only sets the number of samples. Too low a one ends the test early and voids it, so aim high.
  rate_factor: 1.25
dispatch:
  order: issued
