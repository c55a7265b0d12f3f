format_version: 1
description: A model that is already served. Name the server with --set engine.url=http://host:port.
dataset: synthetic
engine:
  name: endpoint
warmup:
  samples: 4
timeouts:
  # The server has loaded its model already.
  startup_s: 120
