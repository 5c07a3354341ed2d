"""Rewrites that change derivatives and no value."""
