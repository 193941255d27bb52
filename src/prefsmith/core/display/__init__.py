"""Rendering of users' text for the labelling app, the reports and the terminal."""
