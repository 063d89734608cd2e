"""Losses, and the weights of rare predicates."""
