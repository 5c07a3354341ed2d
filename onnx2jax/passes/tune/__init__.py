"""Rewrites that only make a graph faster or smaller."""
