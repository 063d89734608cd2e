"""The pair heads that work with any encoder."""
