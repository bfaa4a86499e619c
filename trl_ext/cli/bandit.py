"""`trl-ext bandit`."""

from datetime import datetime

from trl_ext.cli.parser import Parser
from trl_ext.control.bandits import BanditConfig, run_bandits, two_armed_examples


def main(argv: list[str]) -> None:
    description = (
        "Solve ReMax's two-armed examples, and measure regret on posterior bandits. "
        "The curves go to a new folder, bandits-DATE-TIME, unless you name one."
    )
    parser = Parser(BanditConfig, "bandit", description)
    settings = vars(parser.parse_args(argv))
    settings["output_dir"] = settings["output_dir"] or f"bandits-{datetime.now():%Y%m%d-%H%M%S}"
    config = BanditConfig(**settings)

    print(f"{'Values of arms 0 and 1':<34}{'m':>5}{'best P(arm 1)':>15}{'its J_m':>9}{'softmax P(arm 1)':>18}")
    for example in two_armed_examples():
        best = example.best_policy()
        figures = f"{best:>15.4f}{example.objective(best):>9.4f}{example.softmax_policy():>18.4f}"
        print(f"{example.name:<34}{example.retries:>5g}{figures}", flush=True)

    results = run_bandits(config)
    print(f"\n{f'Regret after {config.rounds} rounds':<34}{'mean':>9}{'s.e.':>7}{'instances':>11}")
    for result in results:
        figures = f"{result['regret']:>9.1f}{result['standard_error']:>7.1f}{result['instances']:>11}"
        print(f"{result['task']:<17}{result['label']:<17}{figures}")
    print(f"\nSaved the curves. To draw them, run: trl-ext plot {config.output_dir}")
