"""Readers of public annotation formats, and their conversion to a dataset folder."""
