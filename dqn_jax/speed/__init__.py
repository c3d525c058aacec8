"""Quicker ways to compute what their names say. Each is tested against the obvious way."""
