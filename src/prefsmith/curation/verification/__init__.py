"""Verification: annotators label a random sample of frozen decisions, which bounds their precision."""
