"""Batching, forward passes and decoding. Nothing here knows a method or the trainer."""
