"""Checks of a response against a reference answer."""
