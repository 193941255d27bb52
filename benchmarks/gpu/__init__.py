"""The GPU benchmark, which `make benchmark-gpu` runs."""
