"""Scores each search step, steers the agent, and schedules how often it may."""
