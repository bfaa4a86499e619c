"""From scored groups to the passes of an update: the plugins' stages, advantages and denominators."""
