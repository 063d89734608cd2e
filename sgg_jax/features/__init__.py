"""Extractors, which turn a dataset into a feature store."""
