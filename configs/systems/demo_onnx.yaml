format_version: 1
extends: demo
description: The demo on ONNX Runtime GenAI. Give --model a checkpoint from `tokenrig quantize --recipe awq-int4`.
engine:
  name: onnx
  options:
    provider: cpu
