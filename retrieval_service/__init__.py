"""Corpora to evidence trees, their indexes, and the service that searches them."""
