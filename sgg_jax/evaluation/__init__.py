"""The one evaluator that serves runs and predictions files."""
