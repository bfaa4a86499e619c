"""The studies: each one's task, budget, arms, rates and measures."""

from dataclasses import replace

from trl_ext import ExpectedImprovement, ExternalTraces

from . import readings
from .cipher import Cipher, SpeltCipher
from .lake import Lake
from .readings import last_logged, logged_panel, pass_column, pass_panel
from .shelves import Shelves
from .study import GROUP_SIZE, Arm, Budget, Column, Panel, Study

CIPHER, SPELT_CIPHER = Cipher(), SpeltCipher()
RATES = (3e-4, 1e-3, 3e-3)
LEARNING = Panel("Step", "Held-out pass@1 (%)", readings.learning_curve)
SOONER = Column("Mean pass@1 over training", readings.mean_while_learning, is_compared=True)
COLLAPSED = Column("Runs collapsed", readings.collapsed)
ENTROPY = logged_panel("Entropy", "entropy")

REPO = Study(
    Budget(
        CIPHER,
        kinds=("one untaught",),
        training_problems=32,
        steps=80,
        problems_per_step=2,
        held_out_problems=128,
        samples=2,
        evaluations=4,
    ),
    arms={
        "GRPO": Arm(settings={"loss_type": "grpo"}),
        **{
            f"RePO, {strategy}": Arm("RePO", {"replay_strategy": strategy})
            for strategy in ("recency", "reward", "variance", "full", "random")
        },
    },
    rates=RATES,
    tuned_on=readings.pass_at,
    columns=(
        Column("Generated tokens", readings.generated_tokens, ",.0f"),
        Column("Effective steps", readings.effective_share, is_compared=True),
        pass_column(1, is_compared=True),
    ),
    reference="GRPO",
    panels=(LEARNING, logged_panel("Effective steps so far", "effective_steps")),
)

RL_PLUS = Study(
    Budget(
        CIPHER,
        kinds=("taught", "ambiguous", "untaught"),
        training_problems=96,
        steps=60,
        problems_per_step=8,
        held_out_problems=16,
        samples=128,
    ),
    arms={
        "GRPO": Arm(),
        "SFT": Arm(supervised=1),
        # Only its first half is tuned. The second has the rate that GRPO's own tuning gave.
        "SFT, then GRPO": Arm(settings={"learning_rate": 1e-3}, supervised=0.5),
        "LUFFY's weight": Arm("RLPlus", {"trace_estimator": "luffy"}),
        "RL-PLUS": Arm("RLPlus"),
    },
    rates=RATES,
    tuned_on=readings.first_and_all_tries,
    columns=(
        pass_column(1, is_compared=True),
        pass_column(128, is_compared=True),
        pass_column(128, "untaught"),
        pass_column(128, "ambiguous"),
    ),
    reference="RL-PLUS",
    panels=(pass_panel(), pass_panel("untaught")),
)

COMBINED = replace(
    RL_PLUS,
    arms={
        "GRPO": Arm(),
        "RePO": Arm("RePO"),
        "EI": Arm("EI"),
        "RL-PLUS": Arm("RLPlus"),
        # What a recipe's `method: [repo, rl_plus, ei]` gives.
        "Combined": Arm("RePO", {"scale_rewards": "none"}, (ExternalTraces(), ExpectedImprovement())),
        "Combined without EI": Arm("RePO", {"scale_rewards": "none"}, (ExternalTraces(),)),
    },
    reference="Combined",
    panels=(pass_panel(), pass_panel("ambiguous")),
)

EI = Study(
    Budget(
        CIPHER,
        kinds=("ambiguous",),
        training_problems=480,
        steps=60,
        problems_per_step=8,
        held_out_problems=96,
        samples=16,
    ),
    arms={
        "GRPO": Arm(),
        **{f"Entropy bonus {weight}": Arm(settings={"entropy_coef": weight}) for weight in (0.02, 0.05, 0.1)},
        **{f"EI, retries {retries}": Arm("EI", {"retries": retries}) for retries in (1, 2, 4)},
    },
    rates=(1e-4, 3e-4, 1e-3),
    tuned_on=readings.first_and_all_tries,
    columns=(
        last_logged("Final entropy", "entropy"),
        pass_column(1, is_compared=True),
        pass_column(16, is_compared=True),
    ),
    reference="GRPO",
    panels=(pass_panel(), ENTROPY),
)

PLAIN_STARPO = {"filter_keep_fraction": 1, "use_critic": False, "epsilon_high": 0.2, "beta": 0.001}
GRPO_VARIANT = PLAIN_STARPO | {"scale_rewards": "group"}
CRITIC = {"use_critic": True, "critic_learning_rate": 1e-3}
STARPO = Study(
    Budget(
        Lake(),
        kinds=("lakes",),
        training_problems=320,
        steps=40,
        problems_per_step=8,
        held_out_problems=256,
        samples=1,
        evaluations=4,
    ),
    arms={
        "StarPO": Arm("StarPO", GRPO_VARIANT),
        "Filter alone": Arm("StarPO", GRPO_VARIANT | {"filter_keep_fraction": 0.25}),
        "Critic alone": Arm("StarPO", PLAIN_STARPO | CRITIC),
        "StarPO-S": Arm("StarPO", CRITIC | {"filter_keep_fraction": 0.25}),
    },
    rates=RATES,
    tuned_on=readings.pass_at,
    columns=(
        COLLAPSED,
        last_logged("Final reward spread", "reward_group_std"),
        pass_column(1, is_compared=True),
    ),
    reference="StarPO",
    panels=(LEARNING, logged_panel("Spread of rewards in a group", "reward_group_std")),
)

# The rate is one at which plain StarPO peaked and then decayed on the tuning seed.
STARPO_LONG = replace(
    STARPO,
    budget=replace(STARPO.budget, training_problems=2400, steps=300, held_out_problems=512, evaluations=10),
    arms={
        **STARPO.arms,
        # As many episodes as the filter keeps, but not chosen.
        "Two lakes a step": Arm("StarPO", GRPO_VARIANT | {"per_device_train_batch_size": 2 * GROUP_SIZE}),
        # The paper's updates are of one size, so a run without the filter makes four times as many.
        "Four updates a step": Arm("StarPO", GRPO_VARIANT | {"steps_per_generation": 4}),
    },
    rates=(3e-3,),
    columns=(COLLAPSED, last_logged("Final entropy", "entropy"), SOONER, pass_column(1, is_compared=True)),
    reference="StarPO-S",
    panels=(LEARNING, ENTROPY),
)

RAPO = Study(
    Budget(
        Shelves(),
        kinds=("parcels",),
        training_problems=160,
        steps=40,
        problems_per_step=4,
        held_out_problems=64,
        samples=2,
        evaluations=4,
    ),
    arms={
        "GRPO": Arm(settings={"epsilon_high": 0.28}),
        "RAPO": Arm("RAPO"),
        "No retrieval reward": Arm("RAPO", {"retrieval_advantage_weight": 0}),
        "Additive": Arm("RAPO", {"retrieval_combination": "additive"}),
    },
    rates=RATES,
    tuned_on=readings.mean_while_learning,
    columns=(SOONER, pass_column(1, is_compared=True)),
    reference="GRPO",
    panels=(LEARNING, logged_panel("Training success, with retrieval", "episodes/success")),
)


def on_smollm2(study, arms):
    """With few problems a step, a run takes minutes on a core. No arm is tuned: all have the CPU recipes' rate."""
    problems = min(study.budget.problems_per_step, 4)
    budget = replace(study.budget, task=SPELT_CIPHER, problems_per_step=problems, held_out_problems=96)
    return replace(study, budget=budget, arms=arms, rates=(3e-5,), seeds=(1, 2, 3))


def some_arms(study, *names):
    return {name: study.arms[name] for name in names}


STUDIES = {
    "repo": REPO,
    "rl_plus": RL_PLUS,
    "ei": EI,
    "starpo": STARPO,
    "starpo_long": STARPO_LONG,
    "rapo": RAPO,
    "combined": COMBINED,
    # Tuning gave these two studies' arms different rates, which hides what the methods themselves do.
    "ei_one_rate": replace(EI, rates=(1e-3,)),
    "rapo_one_rate": replace(RAPO, rates=(1e-3,)),
    # Tuning steers clear of collapse, so these arms also run at a rate above the grid.
    "starpo_stressed": replace(STARPO, rates=(1e-2,)),
    "smollm2_repo": on_smollm2(REPO, some_arms(REPO, "GRPO", "RePO, recency")),
    "smollm2_rl_plus": on_smollm2(
        RL_PLUS, RL_PLUS.arms | {"SFT, then GRPO": Arm(supervised=0.5)} | some_arms(COMBINED, "Combined")
    ),
    "smollm2_ei": on_smollm2(EI, some_arms(EI, "GRPO", "Entropy bonus 0.02", "EI, retries 2", "EI, retries 4")),
}
