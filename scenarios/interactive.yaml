# Interactive: Server with tighter limits.
warmup:
  # Published Interactive rates are 31% to 69% of Offline's.
  rate_factor: 0.25
