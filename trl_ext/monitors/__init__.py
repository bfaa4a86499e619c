"""Callbacks that measure a run and warn of trouble."""
