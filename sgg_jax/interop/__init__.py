"""Reads the weights of the PyTorch reference models."""
