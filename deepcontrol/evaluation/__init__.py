"""Scoring a model on questions, and comparing and explaining the scores."""
