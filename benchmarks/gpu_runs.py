"""The model and the runs of `gpu.py`. Each run builds its model anew from one seed, and goes through `train()`."""

import contextlib
import gc
import platform
import random
import tempfile
from dataclasses import dataclass
from importlib.metadata import version

import torch
import trl
from datasets import Dataset
from timing import Clock, step_config, train
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

import trl_ext
from trl_ext.samplers.protocol import BlockingSampler, Sample

TRAINERS = {"stock": trl.GRPOTrainer, "trl-ext": trl_ext.GRPOTrainer}
PROMPTS_PER_STEP, TIMED_STEPS, WARM_UP_TOKENS = 2, 2, 8


@dataclass(frozen=True)
class Size:
    device: str
    model: dict
    group_size: int
    window: int
    """Of every other layer, in the gradient checks only."""
    gradient_lengths: tuple[int, list[int]]
    """The prompt, and each completion of a group: short ones that share an attention block, and long ones."""
    update_lengths: list[tuple[int, int]]
    """Prompt and completion, as is the next."""
    generation_lengths: list[tuple[int, int]]


SIZES = {
    "full": Size(
        "cuda",
        {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
        group_size=8,
        window=1024,
        gradient_lengths=(250, [37, 200, 1500, 7750]),
        update_lengths=[(128, 384), (512, 1536), (512, 7488)],
        generation_lengths=[(128, 256), (1024, 1024), (7744, 256)],
    ),
    "tiny": Size(
        "cpu",
        {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
        group_size=4,
        window=32,
        gradient_lengths=(21, [5, 12, 60, 600]),
        update_lengths=[(8, 24), (16, 80)],
        generation_lengths=[(8, 12), (80, 16)],
    ),
}


class ScriptedSampler(BlockingSampler):
    def __init__(self, draw_batch):
        super().__init__()
        self.draw_batch = draw_batch

    def answer(self, requests):
        return dict(zip(requests, map(Sample, self.draw_batch()), strict=True)) if requests else None


class Measured(BaseException):
    """Ends a run before the work that is not measured. Ours would report an `Exception` as the reward's failure."""


class Probe(Clock):
    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at = stop_at

    def on_rewards(self, completion_ids):
        self.mark("generation")
        self.lengths = set(map(len, completion_ids))
        if self.stop_at == "rewards":
            raise Measured

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        if self.stop_at == "gradient":
            self.gradient = {name: weight.grad for name, weight in model.named_parameters()}
            raise Measured


class Bench:
    def __init__(self, size):
        self.size, self.on_gpu = size, size.device == "cuda"
        if self.on_gpu and not torch.cuda.is_available():
            raise SystemExit("No CUDA device is visible. `--size tiny` runs on the CPU.")
        # EOS lies just past the model's vocabulary, so no sample can end early and neither side needs a setting for it.
        words = ["<pad>", *(f"w{index}" for index in range(1, size.model["vocab_size"])), "<eos>"]
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", padding_side="left"
        )

    def describe(self):
        device = f"CPU ({platform.machine()}), {torch.get_num_threads()} threads"
        if self.on_gpu:
            card = torch.cuda.get_device_properties(0)
            device = f"{card.name}, {card.total_memory / 1e9:.0f} GB"
        return {
            "device": device,
            "versions": ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl")),
            "parameters": self.make_model("meta").num_parameters(),
            "timed batch": f"{PROMPTS_PER_STEP} prompts x {self.size.group_size} completions",
        }

    def make_model(self, device, windowed=False):
        """In bfloat16, so that every precision starts from exactly the same weights."""
        options = self.size.model | {"max_position_embeddings": 40960, "tie_word_embeddings": True, "pad_token_id": 0}
        if windowed:
            layers = ["sliding_attention", "full_attention"] * (options["num_hidden_layers"] // 2)
            options |= {"use_sliding_window": True, "sliding_window": self.size.window, "layer_types": layers}
        config = Qwen3Config(**options, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
        torch.manual_seed(0)
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def gradient(self, side, precision):
        prompt, lengths = self.size.gradient_lengths
        probe = Probe(stop_at="gradient")
        # Two rows at a time, since stock TRL's attention may build every score in float32.
        self.train(side, probe, prompt, lengths, precision=precision, windowed=True, micro_batch=2, max_grad_norm=0.0)
        return {"gradient": probe.gradient}

    def gradient_error(self, side, precision, reference):
        actual = self.gradient(side, precision)["gradient"]
        difference = sum((actual[name].float() - value).square().sum() for name, value in reference.items())
        return {"error": float((difference / sum(value.square().sum() for value in reference.values())).sqrt())}

    def time_update(self, side, prompt, completion, mixed):
        rows = self.size.group_size
        lengths = [completion * (row + 1) // rows if mixed else completion for row in range(rows)]
        probe = Probe()
        peak = self.train(side, probe, prompt, lengths, ties=mixed, steps=1 + TIMED_STEPS)
        updates = [step["step"] - step["generation"] for step in probe.steps[1:]]
        return {"seconds": probe.times()["update"], "steps": updates, "peak_gb": peak}

    def time_generation(self, side, prompt, completion):
        for length in (WARM_UP_TOKENS, completion):
            probe = Probe(stop_at="rewards")
            peak = self.train(side, probe, prompt, [length] * self.size.group_size, sampled=True)
            if probe.lengths != {length}:
                raise RuntimeError(f"Asked for {length} tokens a row, {side} generated {sorted(probe.lengths)}.")
        return {"seconds": probe.steps[0]["generation"], "peak_gb": peak}

    def train(
        self,
        side,
        probe,
        prompt_length,
        lengths,
        *,
        precision="bf16 weights",
        windowed=False,
        sampled=False,
        ties=False,
        steps=1,
        micro_batch=4,
        **settings,
    ):
        """Trains on groups whose completions have these `lengths`. Returns the GPU's peak memory in GB."""
        gc.collect()  # the last trainer, and its model, hang in reference cycles
        if self.on_gpu:
            torch.cuda.empty_cache()
        model = self.make_model(self.size.device, windowed)
        if precision != "bf16 weights":
            model.float()
        rng, tokens = random.Random(0), range(1, self.size.model["vocab_size"])
        # Prompts of one length: left padding would shift stock TRL's positions, and with them its rounding.
        prompts = [rng.choices(tokens, k=prompt_length) for _ in range(PROMPTS_PER_STEP * steps)]
        dataset = Dataset.from_dict({"prompt": [" ".join(f"w{token}" for token in prompt) for prompt in prompts]})

        def draw_batch():
            return [rng.choices(tokens, k=length) for length in lengths * PROMPTS_PER_STEP]

        def rollout(prompts, trainer):
            prompt_ids = self.tokenizer(prompts)["input_ids"]
            return {"prompt_ids": prompt_ids, "completion_ids": draw_batch(), "logprobs": None}

        def reward(completion_ids, **kwargs):
            probe.on_rewards(completion_ids)
            return [0.0 if ties and row // len(lengths) % 2 else float(row % 2) for row in range(len(completion_ids))]

        with tempfile.TemporaryDirectory() as output_dir:
            settings |= {"use_cpu": not self.on_gpu, "tf32": False, "model_init_kwargs": None, "log_level": "error"}
            settings |= {"num_generations": len(lengths), "max_completion_length": max(lengths)}
            settings |= {"gradient_checkpointing": True, "mask_truncated_completions": False}
            settings |= {"shuffle_dataset": False, "dataloader_pin_memory": False}
            rows = PROMPTS_PER_STEP * len(lengths)
            config = step_config(output_dir, steps - 1, rows, micro_batch, precision != "fp32", **settings)
            options = {"processing_class": self.tokenizer}
            if side == "stock" and not sampled:
                options["rollout_func"] = rollout
            trainer = TRAINERS[side](model, reward, config, dataset, **options)
            if side != "stock" and not sampled:  # a `rollout_func` would send ours through TRL's slower sampling code
                trainer._sampler = lambda: ScriptedSampler(draw_batch)
            if self.on_gpu:
                torch.cuda.reset_peak_memory_stats()
            with contextlib.suppress(Measured):
                train(trainer, probe)
        return torch.cuda.max_memory_allocated() / 1e9 if self.on_gpu else None
