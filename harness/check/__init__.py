"""Judge anyone's logs and submission trees."""
