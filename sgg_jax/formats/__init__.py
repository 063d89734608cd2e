"""Readers of other people's annotation formats, and their conversion to a dataset folder."""
