"""The Reward seam, and the judge."""
