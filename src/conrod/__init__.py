"""Conrod, a deep-learning graph engine."""
