"""The demo, its generated encyclopedia, and a tiny random model for tests."""
