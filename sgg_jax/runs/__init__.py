"""Run folders, and trained models loaded from them."""
