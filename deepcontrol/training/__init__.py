"""A training run: its inputs, its checks, the loop, and what the loop calls."""
