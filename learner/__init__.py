"""Rewards, advantages, losses and the networks that they train."""
