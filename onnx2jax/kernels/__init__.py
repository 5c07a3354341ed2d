"""How heavy work runs."""
