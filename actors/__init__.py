"""Rollout workers: the episode loop and the engines that it samples from."""
