"""Analyses and rewrites. Each takes a graph and returns a new one, or facts about it."""
