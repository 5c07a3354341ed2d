"""Variants that run in C++ on the CPU, inside XLA's program. `src/` has their source."""
