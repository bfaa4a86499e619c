"""Problems to train on."""

from trl_ext.data.benchmarks import BENCHMARKS
from trl_ext.data.held_out import without_held_out
from trl_ext.data.loading import load_held_out, load_problems
from trl_ext.data.trajectories import read_trajectories
from trl_ext.data.word_problems import word_problems

__all__ = ["BENCHMARKS", "load_held_out", "load_problems", "read_trajectories", "without_held_out", "word_problems"]
