"""Detectors. Each turns one photo's maps into `Candidates`, of which NMS keeps the best."""
