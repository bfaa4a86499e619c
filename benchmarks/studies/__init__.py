"""Seeded comparisons of the methods. docs/studies.md has the results."""
