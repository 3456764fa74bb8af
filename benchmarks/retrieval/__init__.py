"""The retrieval service benchmark, its baseline and its generated data."""
