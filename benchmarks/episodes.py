"""Multi-turn training steps."""

import statistics
import tempfile
from collections.abc import Sequence
from typing import Literal

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer

import trl_ext
from trl_ext.envs import Sokoban, TextGame

from .buffers import STEP_BUFFER_SIZES, write_random_buffer
from .processes import apart
from .timing import MODEL, Clock, step_config, time_columns, train

GROUP_SIZE, TURN_TOKENS = 8, 16
SIDES = {
    "plain": "Plain loop and stock TRL",
    "none": "trl-ext, no group with equal returns",
    "half": "trl-ext, half with equal returns",
}
# With the paper's means: about 92 tokens a step, and three steps a trajectory.
REPLY_TOKENS, CALLS, RAPO_GROUP_SIZE = 40, 2, 16
RESULT = (
    "Doc 1 (Title: Danube) The Danube rises in the Black Forest and flows southeast through ten countries, passing "
    "Vienna, Bratislava, Budapest and Belgrade, to the Black Sea."
)


def make_env():
    """Sokoban that never ends by itself, so that every episode has every turn."""

    class Endless(TextGame):
        def step(self, reply):
            text, _, over, _, info = super().step(reply)
            if over:
                self.game.reset(seed=0)
            return text, 0.0, False, False, info

    return Endless(Sokoban(), think=False, max_actions=100)


def plain_loop(turns):
    """Each turn calls `generate` once, on every episode's whole history."""

    def rollout(prompts, trainer):
        tokenizer, envs, histories = trainer.processing_class, [make_env() for _ in prompts], []
        for row, env in enumerate(envs):
            text, info = env.reset(seed=trainer.state.global_step * len(envs) + row // GROUP_SIZE)
            messages = [{"role": "system", "content": info["system"]}, {"role": "user", "content": text}]
            opening = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            histories.append(tokenizer(opening + info["prefill"])["input_ids"])
        prompt_ids, masks = [list(ids) for ids in histories], [[] for _ in envs]
        options = {"max_new_tokens": TURN_TOKENS, "do_sample": True, "top_k": 0, "stop_strings": "</answer>"}
        for turn in range(1, turns + 1):
            batch = tokenizer.pad({"input_ids": histories}, return_tensors="pt").to(trainer.model.device)
            with torch.no_grad():
                output = trainer.model.generate(**batch, **options, tokenizer=tokenizer, use_cache=True)
            for env, history, mask, row in zip(
                envs, histories, masks, output[:, batch["input_ids"].size(1) :], strict=True
            ):
                reply = [token for token in row.tolist() if token != tokenizer.pad_token_id] or [tokenizer.eos_token_id]
                text, *_, info = env.step(tokenizer.decode(reply))
                frame = f"<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{info['prefill']}"
                following = tokenizer(frame)["input_ids"] if turn < turns else []
                history += reply + following
                mask += [1] * len(reply) + [0] * len(following)
        completions = [history[len(ids) :] for history, ids in zip(histories, prompt_ids, strict=True)]
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    return rollout


def measure(side, turns, states, model, steps, micro_batch):
    clock = Clock()

    def reward(completion_ids, **kwargs):
        clock.mark("generation")
        clock.add("tokens", sum(map(len, completion_ids)))
        return [row % 2 * (side != "half" or row // GROUP_SIZE % 2) for row in range(len(completion_ids))]

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    with tempfile.TemporaryDirectory() as output_dir:
        settings = {"num_generations": GROUP_SIZE, "max_completion_length": 4096, "scale_rewards": "none"}
        config = step_config(output_dir, steps, states * GROUP_SIZE, micro_batch, **settings)
        shared = {"processing_class": tokenizer}
        if side == "plain":
            rows = Dataset.from_dict({"prompt": ["-"] * states})
            trainer = trl.GRPOTrainer(model, reward, config, rows, rollout_func=plain_loop(turns), **shared)
        else:
            shared["episodes"] = trl_ext.EpisodeConfig(max_turns=turns, max_turn_length=TURN_TOKENS)
            trainer = trl_ext.GRPOTrainer(model, reward, config, env=make_env, **shared)
        logs = train(trainer, clock)

    prompt = logs[-1]["num_tokens"] / len(logs) / (states * GROUP_SIZE)
    prompt -= statistics.fmean(log["completions/mean_length"] for log in logs)
    return clock.times() | {"tokens": clock.mean("tokens"), "prompt": prompt}


def episodes(
    sides: Sequence[Literal[*SIDES]] = tuple(SIDES),
    model: str = MODEL,
    steps: int = 2,
    states: int = 2,
    micro_batch: int = 4,
):
    """Times steps of five turns of Sokoban, with a group for each of --states. The model needs a ChatML template.

    The side `plain` is a loop around stock TRL. `none` and `half` are ours, with that many groups of equal returns.
    """
    plain = None
    for side in sides:
        r = apart(measure, side, 5, states, model, steps, micro_batch)
        lengths = f"{r['prompt']:.0f} + {r['tokens'] / states / GROUP_SIZE:.0f}"
        ratio = f"**{plain / r['step']:.1f}x**" if plain else ""
        plain = r["step"] if side == "plain" else plain
        yield {"Trainer": SIDES[side], **time_columns(r), "Tokens an episode": lengths, "Speed-up": ratio}


def episode_scaling(
    turns: Sequence[int] = (2, 5, 10, 20), model: str = MODEL, steps: int = 1, states: int = 1, micro_batch: int = 4
):
    """Our cost a token as episodes of Sokoban lengthen."""
    for count in turns:
        r = apart(measure, "none", count, states, model, steps, micro_batch)
        tokens = r["tokens"] + states * r["prompt"]  # a group's prompt counts once, as it is forwarded once
        times = {"Step": f"{r['step']:.1f} s", "A token": f"{1000 * r['step'] / tokens:.1f} ms"}
        yield {"Turns": count, "Tokens a step": f"{tokens:,.0f}", **times}


class FixedCalls:
    def reset(self, *, seed=None, options=None):
        self.calls, self.reward = 0, options["noise_seed"] % 1000 / 1000
        return f"Which sea does river {seed} reach? Search before you answer.", {"inline": True}

    def step(self, reply):
        self.calls += 1
        is_over = self.calls > CALLS
        return f" <result>\n{RESULT}\n</result>", self.reward * is_over, is_over, False, {}


def measure_rapo(buffer, model, steps):
    with tempfile.TemporaryDirectory() as output_dir:
        settings = {"num_generations": RAPO_GROUP_SIZE, "max_completion_length": 2048}
        config = step_config(output_dir, steps, RAPO_GROUP_SIZE, 4, **settings)
        episodes = trl_ext.EpisodeConfig(max_turn_length=REPLY_TOKENS)
        plugins = [trl_ext.StepRetrieval(buffer)] if buffer else []
        trainer = trl_ext.GRPOTrainer(model, args=config, env=FixedCalls, episodes=episodes, plugins=plugins)
        # No reply ends early, so both sides generate the same number of tokens.
        trainer.model.lm_head.register_forward_hook(
            lambda _, __, logits: logits.index_fill(-1, torch.tensor(trainer.eos_token_ids, device=logits.device), -1e4)
        )
        logs = train(trainer)[1:]  # the first step is warm-up
    names = ("step_time", "time/optimizer", "time/insert", "tokens/generated", "tokens/forwarded")
    return {name: statistics.mean(log[name] for log in logs) for name in names}


def rapo_step(sizes: Sequence[int] = STEP_BUFFER_SIZES, model: str = MODEL, steps: int = 2):
    """Times our GRPO step, and then RAPO's with step buffers of these --sizes, for the same generated tokens."""
    for size in [0, *sizes]:
        with tempfile.TemporaryDirectory() as folder:
            if size:
                write_random_buffer(folder, size)
            r = apart(measure_rapo, size and folder, model, steps)
        step = r["step_time"] + r["time/optimizer"]
        if not size:
            plain = step
        yield {
            "Trainer": f"RAPO, {size:,} steps" if size else "GRPO",
            "Step": f"{step:.1f} s",
            "Against GRPO": f"{step / plain:.2f}x",
            "Retrieval": f"{r['time/insert'] / step:.1%}",
            "Tokens generated": f"{r['tokens/generated']:,.0f}",
            "Forwarded in the update": f"{r['tokens/forwarded']:,.0f}",
        }
