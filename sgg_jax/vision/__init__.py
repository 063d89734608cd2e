"""Backbones, detectors and RoI heads, as ordinary Flax modules."""
