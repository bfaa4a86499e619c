"""Loads what training saved, as the model that was trained."""
