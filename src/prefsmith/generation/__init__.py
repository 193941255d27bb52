"""`generate`: responses sampled from policies."""
