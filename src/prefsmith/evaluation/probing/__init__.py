"""Probes: edits that add no quality to a response, and the change in reward that they cause."""
