"""RePO (Li et al., arXiv 2506.09340): a second GRPO term over a problem's earlier completions."""

from trl_ext.methods.repo.replay import Replay

__all__ = ["Replay"]
