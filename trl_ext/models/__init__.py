"""The model: loading, packed forward passes, scoring and the value model."""
