"""Scenes, their features, and how both are stored and batched."""
