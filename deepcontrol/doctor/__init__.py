"""Checks that a machine or a cluster can train, and says how to fix what cannot."""
