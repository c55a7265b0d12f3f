# Server: queries arrive at random at the target rate, and TTFT and TPOT have limits.
warmup:
  # Published Server rates are 82% to 98% of Offline's. This is a safe start; `tokenrig search` finds the highest.
  rate_factor: 0.7
