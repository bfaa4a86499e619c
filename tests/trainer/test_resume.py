"""A resumed run ends on the unbroken run's weights, bit for bit."""

import itertools
import random
import shutil
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from harness import checksum_reward, fixed_rollouts, problems, relative_error, train
from methods import OPTIONS
from peft import LoraConfig, get_peft_model
from resume_runs import MID_CYCLE, NO_SAVES, assert_identical, assert_resumes_exactly, options_of, weights
from safetensors.torch import load_file
from tiny_models import TEXT, load_model
from transformers import BitsAndBytesConfig

from trl_ext import Plugin, Replay, Rollout, Term
from trl_ext.cli import main
from trl_ext.learn import rollout_batch

# An epoch has eight micro-steps, so its third optimizer step is short.
SHORT_LAST_STEP = {"gradient_accumulation_steps": 3, "max_steps": 8}
EVALUATED = {"eval_dataset": problems().take(1), "per_device_eval_batch_size": 4}


def lora(**options):
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)


def noisy_reward(ids, flat):
    return checksum_reward(ids, flat) + random.random() + np.random.rand()


@pytest.mark.parametrize("method", OPTIONS)
def test_each_method_in_and_between_cycles(tiny, method):
    assert_resumes_exactly(tiny(), lambda: options_of(method), steps=[7, 12])


@pytest.mark.parametrize("method", OPTIONS)
def test_each_method_with_lora_kl_and_short_last_steps(tiny, method):
    def options():
        return options_of(method, **SHORT_LAST_STEP, beta=0.2, peft_config=lora(lora_dropout=0.1))

    assert_resumes_exactly(tiny(), options, steps=[4])


SETTINGS = {
    "one step a generation": ({"gradient_accumulation_steps": 2, "num_iterations": 1, "max_steps": 5}, [3]),
    "stock generation": ({"repetition_penalty": 1.1, "max_steps": 10}, [5]),
    "bnpo": ({"loss_type": "bnpo", **SHORT_LAST_STEP}, [4]),
    "bfloat16": ({"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "max_steps": 6}, [3]),
    "evaluated by steps": ({**EVALUATED, "eval_strategy": "steps", "eval_steps": 3, "max_steps": 7}, [3]),
    "evaluated after the save": (
        {**EVALUATED, **SHORT_LAST_STEP, "eval_strategy": "epoch", "score": noisy_reward},
        [3],
    ),
    "saved by epochs": ({**SHORT_LAST_STEP, "max_steps": -1, "num_train_epochs": 2, "save_strategy": "epoch"}, [3]),
    "streamed": ({"dataset": problems().to_iterable_dataset(), "max_steps": 18}, [8, 11]),
    "streamed, short last steps": ({"dataset": problems().to_iterable_dataset(), **SHORT_LAST_STEP}, [3, 4]),
    "moving reference": ({"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 7}, [3]),
    "finished": ({"max_steps": 3}, [3]),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(tiny, name):
    options, steps = SETTINGS[name]
    assert_resumes_exactly(tiny(), lambda: MID_CYCLE | options | {"plugins": [Replay("random", 2)]}, steps)


def test_adaptive_entropy(tiny):
    options = {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9.0, "max_steps": 6}
    assert_resumes_exactly(tiny(), lambda: MID_CYCLE | options, steps=[3])


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "mixtral", "qwen3_moe"])
def test_models_with_tied_or_renamed_weights(tiny, architecture):
    assert_resumes_exactly(tiny(architecture), lambda: MID_CYCLE | {"max_steps": 5}, steps=[3])


def test_the_best_model_gets_its_renamed_weights_back(tiny):
    options = MID_CYCLE | EVALUATED | {"max_steps": 3, "warmup_steps": 0, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "reward", "greater_is_better": True}
    calls = itertools.count()
    result = train(tiny("mixtral"), **options, score=lambda ids, flat: checksum_reward(ids, flat) - next(calls))
    assert result.trainer.state.best_global_step == 1
    assert_identical(weights(result), result.weights[1])


def test_qlora(tiny):
    def options():
        quantized = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        halved = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
        return MID_CYCLE | halved | {"max_steps": 5, "peft_config": lora(), "quantization_config": quantized}

    assert_resumes_exactly(tiny(hidden_size=64, intermediate_size=64, head_dim=16), options, steps=[3])


def test_an_earlier_adapter_stays_the_reference(tiny):
    def run(**options):
        torch.manual_seed(0)
        return train(get_peft_model(load_model(tiny()), lora()), **MID_CYCLE | {"beta": 0.2, "max_steps": 6} | options)

    unbroken = run()
    assert_identical(weights(run(resume="out/checkpoint-3")), weights(unbroken))


def test_stock_trl_is_exact_only_between_cycles(tiny):
    options = MID_CYCLE | {"trainer_class": trl.GRPOTrainer, "max_steps": 6}
    unbroken = weights(train(tiny(), **options))
    within, between = (weights(train(tiny(), resume=f"out/checkpoint-{n}", **options | NO_SAVES)) for n in (3, 4))
    assert_identical(between, unbroken)
    assert relative_error(within, unbroken) > 1e-3


def test_a_trainer_can_go_back_to_its_own_checkpoint(tiny):
    result = train(tiny(), **options_of("repo", max_steps=10))
    unbroken = {name: weight.clone() for name, weight in weights(result).items()}
    result.trainer.train(resume_from_checkpoint="out/checkpoint-5")
    assert len(result.gradients) == 15
    assert_identical(weights(result), unbroken)


def test_the_first_evaluation_logs_nothing_from_the_stored_cycle(tiny):
    options = MID_CYCLE | EVALUATED | {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}
    options |= {"shuffle_dataset": False}
    runs = [train(tiny(), **options), train(tiny(), resume="out/checkpoint-1", **options)]
    unbroken, resumed = ([log.get("eval_rows/skipped") for log in run.trainer.state.log_history] for run in runs)
    assert 0 in unbroken
    assert resumed == unbroken


@pytest.mark.parametrize(
    "smaller",
    [
        {"max_tokens_per_pass": 22},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "steps_per_generation": 8},
    ],
    ids=str,
)
def test_smaller_passes_apply_to_the_stored_cycle(tiny, smaller):
    """As after running out of memory. No row has more than 22 tokens."""
    options = MID_CYCLE | {"max_steps": 4, "dataset": problems(flat=[False] * 4)}
    unbroken = train(tiny(), **options)
    resumed = train(tiny(), resume="out/checkpoint-2", **options | smaller)
    assert max(ids.numel() for ids in resumed.forwards) <= 22 < max(ids.numel() for ids in unbroken.forwards)
    assert relative_error(resumed.gradients[0], unbroken.gradients[2]) < 1e-4


def test_a_kl_penalty_can_be_added_mid_cycle(tiny):
    """Until the weights move, the penalty has no gradient, so the two checkpoints have the same weights."""
    options = MID_CYCLE | {"max_steps": 2, "optim": "sgd", "warmup_steps": 0, "learning_rate": 0.05}
    options |= {"rollout_func": fixed_rollouts(), "dataset": problems(flat=[False] * 4)}
    penalised = train(tiny(), **options, beta=0.5)
    plain = train(tiny(), **options)
    resumed = train(tiny(), resume="out/checkpoint-1", **options, beta=0.5)
    assert relative_error(resumed.gradients[0], penalised.gradients[1]) < 1e-4
    assert relative_error(resumed.gradients[0], plain.gradients[1]) > 1e-3


def test_other_batches_keep_the_buffer_and_say_what_is_lost(tiny, caplog):
    train(tiny(), **options_of("repo", max_steps=5))
    resumed = train(tiny(), resume=True, **options_of("repo", max_steps=6, num_iterations=1))
    assert "`num_iterations` from 2 to 1" in caplog.text
    assert len(resumed.batches) == 1
    assert resumed.logs[-1]["replay/hit_rate"] == 1


class Drifting(Plugin):
    """Has state of awkward kinds, and gives advantages for each token and as NumPy numbers."""

    def setup(self):
        self.load_state_dict({"net/level": torch.tensor(1.0, dtype=torch.bfloat16)})

    def shape(self, groups):
        self.level = self.level + self.run.rng.random()

        def shaped(index, r):
            advantage = r.advantage + float(self.level)
            advantage = advantage * torch.linspace(0, 1, len(r.completion_ids)) if index % 2 else np.float32(advantage)
            return replace(r, advantage=advantage)

        return [replace(g, rollouts=tuple(shaped(*pair) for pair in enumerate(g.rollouts))) for g in groups]

    def state_dict(self):
        grid = torch.eye(2, 3, dtype=torch.bool)
        return {"net/level": self.level, "grid": grid, "row": grid[0], "turned": grid.T, "none": torch.empty(0)}

    def load_state_dict(self, state):
        self.level = state["net/level"]


def test_a_users_plugin(tiny):
    assert_resumes_exactly(tiny(), lambda: MID_CYCLE | {"max_steps": 6, "plugins": [Drifting()]}, steps=[1])


class Ending(Enum):
    WON = 1


@dataclass(frozen=True, eq=False)
class LaterRollout(Rollout):
    values: torch.Tensor | None = None
    spans: tuple[tuple[int, int], ...] = ()
    ending: Ending | None = None
    other_term: Term | None = None


def test_a_field_added_to_rollout_is_stored_and_defaults_in_older_files(tiny, monkeypatch):
    def restored():
        return train(tiny(), resume="out/checkpoint-1", **MID_CYCLE | {"max_steps": 2}).trainer._rollout_batch

    class Filling(Plugin):
        def shape(self, groups):
            def filled(r):
                return LaterRollout(**{name: getattr(r, name) for name in Rollout.__match_args__}, **added(r))

            return [replace(group, rollouts=tuple(map(filled, group.rollouts))) for group in groups]

    def added(r):
        return {"values": r.completion_ids / 2, "spans": ((0, 1),), "ending": Ending.WON, "other_term": Term("x", 2)}

    train(tiny(), **MID_CYCLE | {"max_steps": 1})
    monkeypatch.setattr(rollout_batch, "Rollout", LaterRollout)
    assert {(r.values, r.spans, r.ending) for r in restored().rollouts} == {(None, (), None)}
    train(tiny(), **MID_CYCLE | {"max_steps": 1}, plugins=[Filling()])
    last = restored().rollouts[-1]
    assert (last.spans, last.ending, last.other_term) == (((0, 1),), Ending.WON, Term("x", 2))
    assert_identical(last.values, last.completion_ids / 2)


def test_the_command_line(tiny, capsys):
    flags = f"train cpu/combined --model_name_or_path {tiny(alphabet=TEXT)} --output_dir out --bf16 false"
    flags += " --max_steps 5 --max_completion_length 56 --train_size 4 --eval_size 2 --num_iterations 2"
    flags += " --save_strategy steps --save_steps 1 --learning_rate 0.003"
    main(flags.split())
    unbroken = load_file(Path("out/model.safetensors").rename("unbroken.safetensors"))
    assert relative_error(load_file("out/checkpoint-3/model.safetensors"), unbroken) > 1e-4
    shutil.rmtree("out/checkpoint-5")
    Path("out/checkpoint-4/trainer_state.json").write_text("{")
    capsys.readouterr()

    main([*flags.split(), "--resume_from_checkpoint", "true"])
    assert_identical(load_file("out/model.safetensors"), unbroken)
    assert "% before, " in capsys.readouterr().out

    Path("out/checkpoint-5/trl_ext_state.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"trl-ext: error: .*checkpoint-5.* is missing, so Replay cannot be restored"):
        main([*flags.split(), "--resume_from_checkpoint", "true"])


def test_going_back_names_the_later_checkpoint(tiny, caplog):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    train(tiny(), **saving)
    train(tiny(), resume=True, **saving)
    assert "is later than" not in caplog.text
    train(tiny(), resume="out/checkpoint-1", **saving)
    assert "checkpoint-3 is later than the checkpoint being resumed" in caplog.text
