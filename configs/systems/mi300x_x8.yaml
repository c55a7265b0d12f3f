format_version: 1
extends: mi300x_x1
description: Llama-2-70B FP8 on eight MI300X, one replica each. Checked against vLLM's options, but not yet run on them.
replicas:
  count: 8
