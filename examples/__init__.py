"""Short examples of extending DeepControl."""
