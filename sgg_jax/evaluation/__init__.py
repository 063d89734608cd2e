"""Computes the metrics, with the same code for runs and for predictions files."""
