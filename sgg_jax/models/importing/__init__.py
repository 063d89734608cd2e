"""Imports the weights of the PyTorch reference models."""
