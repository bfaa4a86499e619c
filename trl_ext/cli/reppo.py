"""`trl-ext reppo`."""

import sys

from trl_ext.cli.parser import Parser
from trl_ext.control import RePPOConfig, train_reppo


def main(argv: list[str]) -> None:
    description = "Train RePPO or a baseline. Defaults are the paper's for the environment: see docs/control.md."
    config = RePPOConfig(**vars(Parser(RePPOConfig, "reppo", description).parse_args(argv)))
    try:
        results = train_reppo(config)
    except KeyboardInterrupt:
        print("Interrupted. Add --resume to continue from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
    label, last = results["label"], results["log_history"][-1]
    figures = ", ".join(f"{name} {last[name]:.4g}" for name in ("return", "eval_return", "entropy") if name in last)
    print(f"{label} on {config.env} after {last['step']:,} steps: {figures}. Saved in {config.output_dir}")
