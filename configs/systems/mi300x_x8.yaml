format_version: 1
extends: mi300x_x1
description: Llama-2-70B FP8 on eight MI300X, one replica each, from AMD's published settings. It has not yet run on them.
replicas:
  count: 8
benchmarks:
  # AMD's v5.1 rates were 93, 83.5 and 29.5, on a patched vLLM. Under latency limits, stock starts a tenth lower.
  llama2-70b:
    offline: {qps: 93}
    server: {qps: 75}
    interactive: {qps: 26.5}
