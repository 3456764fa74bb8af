"""The learning benchmark, and what the other benchmarks of control share with it."""
