"""A checkpoint of format 1 must resume in every later version. Never write that fixture again.

For a new format, add a fixture beside it:
`PYTHONPATH=tests/support python tests/trainer/test_resume_format.py tests/fixtures/format_2`.
"""

import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from harness import encode, train
from paths import FIXTURES
from resume_runs import weights
from safetensors.torch import load_file, save_file
from small_envs import play
from tiny_models import EOS, save_model

from trl_ext import Critic, Replay, Source, training_states
from trl_ext.learn.rollout_batch import RolloutBatch
from trl_ext.trainer.state_file import FILE_NAME, FORMAT_VERSION, read_state

CHECKPOINT = FIXTURES / "format_1/checkpoint-3"


def rollout(prompts, trainer):
    step = trainer.state.global_step
    ids = [[4 + (3 * row + step) % 13] * (1 + row % 3) + [EOS] for row in range(len(prompts))]
    return {"prompt_ids": [encode(trainer, prompt) for prompt in prompts], "completion_ids": ids, "logprobs": None}


def run(model, **options):
    """Needs none of transformers' pickles: plain SGD at one rate, set rollouts, and a whole generation a step."""
    dataset = Dataset.from_dict({"prompt": ["1+1=", "7"], "flat": [False, False]})
    options |= {"gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 6}
    return train(model, dataset=dataset, rollout_func=rollout, plugins=[Replay("random", 2)], **options)


def test_format_1_opens_whole():
    values, sections = read_state(CHECKPOINT / FILE_NAME)
    assert values["plugins"] == ["Replay"]
    assert len(sections["plugin.Replay"]["sizes"]) == 2
    groups = RolloutBatch.decode(values["cycle"], sections["cycle"]).groups
    assert [[r.source for r in group.rollouts] for group in groups] == [[Source.POLICY] * 4, [Source.REPLAY] * 2] * 2
    assert [r.completion_ids.tolist() for r in groups[0].rollouts] == [[6, 1], [9, 9, 1], [12, 12, 12, 1], [15, 1]]
    assert [group.rollouts[0].term.name for group in groups] == ["main", "replay"] * 2


def test_format_1_resumes_to_the_weights_that_its_run_reached():
    resumed = run(str(CHECKPOINT), resume=str(CHECKPOINT))
    assert (len(resumed.gradients), len(resumed.batches)) == (3, 1)
    assert resumed.logs[-2]["replay/hit_rate"] == 1
    expected = load_file(CHECKPOINT.with_name("final_weights.safetensors"))
    torch.testing.assert_close(weights(resumed), expected, rtol=0, atol=1e-5)


def test_episodes_of_format_1_resume_with_their_critic_and_replay_buffer():
    """Written by trl-ext 0.1.0 between a generation's two updates. The next generation revisits its states."""
    checkpoint = FIXTURES / "episodes_format_1/checkpoint-1"
    options = {"train_dataset": training_states(4), "num_iterations": 2, "scale_rewards": "none", "max_steps": 3}
    resumed = play(str(checkpoint), resume=str(checkpoint), plugins=[Replay(), Critic()], **options)
    expected = load_file(checkpoint.with_name("step_2_weights.safetensors"))
    torch.testing.assert_close({name: resumed.weights[1][name] for name in expected}, expected, rtol=0, atol=1e-5)
    assert resumed.logs[-1]["replay/hit_rate"] == 1


def test_the_current_format_has_a_fixture():
    assert (FIXTURES / f"format_{FORMAT_VERSION}/checkpoint-3" / FILE_NAME).exists()


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as scratch, chdir(scratch):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
        model = save_model("model", "llama", num_attention_heads=2, num_key_value_heads=1, **sizes)
        result = run(model, save_strategy="steps", save_steps=3)
        pickles = shutil.ignore_patterns("*.pt", "*.pth", "*.bin")
        shutil.copytree("out/checkpoint-3", target / "checkpoint-3", ignore=pickles)
        save_file(weights(result), target / "final_weights.safetensors")
