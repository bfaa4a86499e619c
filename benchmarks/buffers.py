"""RePO's replay buffer and RAPO's step buffer, as they grow."""

import statistics
import tempfile
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from trl_ext import Group, Problem, RePOConfig, RePOTrainer, Rollout
from trl_ext.data import word_problems
from trl_ext.methods.rapo.buffer import KEY_TOKENS, StepBuffer, history_key, probe
from trl_ext.methods.rapo.buffer_files import write_files
from trl_ext.tools.encoder import DEFAULT_ENCODER, Encoder

from .timing import MODEL, Clock, step_config, timed, train

GROUP_SIZE, STORED_TOKENS = 8, 32
STEP_BUFFER_SIZES = (170_000, 1_700_000)
# About the length of a step in the paper's buffer, 92 tokens.
STEP = (
    "<think>I need to know where the river rises.</think> <search>source of the Danube</search> <result>\nDoc 1 "
    "(Title: Danube) The Danube rises in the Black Forest of Germany and flows to the southeast through ten countries, "
    "passing Vienna, Bratislava, Budapest and Belgrade before it drains into the Black Sea.\n</result>"
)


def write_random_buffer(folder, size, encoder=DEFAULT_ENCODER):
    """`size` random unit keys, in trajectories of three steps and five trajectories a question."""
    vectors = probe(Encoder(encoder, "cpu", KEY_TOKENS))
    generator = torch.Generator().manual_seed(0)

    def entry(row):
        return SimpleNamespace(step=STEP, question=row // 15, reward=row // 3 % 5 / 4, final=row % 3 == 2)

    def batches():
        for start in range(0, size, 10_000):
            rows = range(start, min(start + 10_000, size))
            keys = torch.nn.functional.normalize(torch.rand(len(rows), vectors.shape[1], generator=generator) - 0.5)
            yield keys.numpy(), list(map(entry, rows))

    write_files(folder, encoder, vectors, batches())


def retrieval(
    sizes: Sequence[int] = STEP_BUFFER_SIZES,
    histories: Sequence[int] = (16, 256),
    encoder: str = DEFAULT_ENCODER,
    device: str = "cpu",
):
    """Times `StepBuffer.retrieve` over buffers of random keys, which it deletes afterwards."""
    encode = Encoder(encoder, device, KEY_TOKENS)
    encode(["warm-up"])
    encoded = cache(lambda texts: timed(encode, texts))  # so that the encoder runs once for all sizes
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_random_buffer(folder, size, encoder)
            buffer, opening = timed(StepBuffer, folder, device=device)
            buffer._encode = lambda texts: encoded(tuple(texts))[0]
            buffer.retrieve([("warm-up", [])])
            for count in histories:
                asked = [(f"Which sea does river {i} reach?", [STEP] * (1 + i % 3)) for i in range(count)]
                _, encoding = encoded(tuple(history_key(*history) for history in asked))
                _, search = timed(buffer.retrieve, asked)
                seconds = {"Opening": opening, "Encoding": encoding, "Search": search}
                case = {"Steps": f"{size:,}", "Histories": count}
                yield case | {name: f"{value:.2f} s" for name, value in seconds.items()}


def fill_replay_buffer(replay, problems, group_size, tokens):
    ids = torch.arange(tokens)
    rollouts = (Rollout((1,), ids, ids >= 0, 1.0, old_logps=torch.zeros(tokens)),) * group_size
    replay.record([Group(Problem({"id": number}, (1,)), rollouts) for number in range(problems)])


def replay_buffer(sizes: Sequence[int] = (1_000, 10_000, 100_000), model: str = MODEL, steps: int = 40):
    """Times RePO's step with this many problems stored.

    --model gives only the tokenizer. The model that trains is tiny, so that it hides no cost of the buffer's.
    """

    def reward(completions, **_):
        return [float(row % 2) for row in range(len(completions))]

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {"num_generations": GROUP_SIZE, "max_completion_length": 4, "gradient_checkpointing": True}
    for size in sizes:
        torch.manual_seed(0)
        policy, clock = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)), Clock()
        with tempfile.TemporaryDirectory() as output_dir:
            config = step_config(output_dir, steps, 4 * GROUP_SIZE, 4 * GROUP_SIZE, False, RePOConfig, **settings)
            config.model_init_kwargs = None
            trainer = RePOTrainer(policy, reward, config, word_problems(4), processing_class=tokenizer)
            [replay] = trainer.plugins
            fill_replay_buffer(replay, size, GROUP_SIZE, STORED_TOKENS)
            train(trainer, clock)
        ends = [step["start"] + step["step"] for step in clock.steps]
        low, median, high = statistics.quantiles(1000 * (after - before) for before, after in pairwise(ends))
        yield {
            "Problems stored": f"{len(replay.buffer):,}",
            "Buffer": f"{replay.buffer.tokens * 8 / 1e6:.0f} MB",
            "Median step (quartiles)": f"{median:.0f} ms ({low:.0f} to {high:.0f})",
        }
