"""Contexts in, sampled tokens out: one protocol, and its four implementations."""
