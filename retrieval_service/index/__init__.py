"""Builds an index, stores it and opens it."""
