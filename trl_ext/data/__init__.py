"""Problems to train on."""

from trl_ext.data.loading import load_problems
from trl_ext.data.word_problems import word_problems

__all__ = ["load_problems", "word_problems"]
