"""Conrod's benchmark set. Run it with ``python -m benchmarks``."""
