"""Relation models: context encoders, pair heads and the layers they share."""
