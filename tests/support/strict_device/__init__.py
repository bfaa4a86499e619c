"""A second device that is as strict as a GPU and needs none, and training runs on it."""
