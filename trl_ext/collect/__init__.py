"""Problems in, scored groups out. Nothing here knows the trainer."""
