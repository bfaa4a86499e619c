"""What reaches a stand-in Hub from the real client."""

import html
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import trl
from harness import PROMPTS, build, problems, train
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from small_envs import digit_steps, play
from stand_in_hub import REPO, TOKEN, only_hub
from tiny_models import TEXT, load_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_ext import Critic, StepRetrieval, VarianceFilter
from trl_ext.cli import main
from trl_ext.errors import InputError
from trl_ext.methods.ei import ExpectedImprovement
from trl_ext.methods.repo import Replay
from trl_ext.methods.rl_plus import ExternalTraces
from trl_ext.plugin import Paper, Plugin

CANARY = "86753+09142=95"
PUSH = {"push_to_hub": True, "hub_model_id": REPO, "hub_token": TOKEN}
SAVE = {"save_strategy": "steps", "save_steps": 1, "hub_always_push": True}
CHECKPOINTS = {
    "end": set(),
    "every_save": set(),
    "checkpoint": {"last-checkpoint"},
    "all_checkpoints": {"checkpoint-1", "checkpoint-2"},
}
METHODS = {
    "repo": ("RePO", "2506.09340", "Siheng Li"),
    "rl-plus": ("RL-PLUS", "2508.00222", "Yihong Dong"),
    "ei-advantages": ("EI advantages", "2606.00151", "Soichiro Nishimori"),
}


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with only_hub(tmp_path / "hub") as hub:
        yield hub


def private_data():
    return problems(prompt=[CANARY + prompt for prompt in PROMPTS])


def leaked(hub):
    """Each secret is looked for in the form that it has on disk."""
    completions = Path("out/completions/completions_00001.parquet").read_bytes()
    assert CANARY.encode() in completions
    secrets = {"token": TOKEN.encode(), "prompt": CANARY.encode()}
    if (state := Path("out/checkpoint-2/trl_ext_state.safetensors")).exists():
        secrets["buffer"] = max((tensor.numpy().tobytes() for tensor in load_file(state).values()), key=len)
    return {name for name, secret in secrets.items() if secret in hub.received}


def assert_cites(folder, *tags):
    card = ModelCard.load(Path(folder, "README.md"))
    procedure, citations = card.text.split("## Citations")
    assert "huggingface.co/papers/2402.03300" in procedure  # GRPO's
    assert {"trl", "grpo", "trl-ext", *tags} <= set(card.data.tags)
    for tag, (name, arxiv_id, author) in METHODS.items():
        found = [
            tag in card.data.tags,
            bool(re.search(rf"- {name}, based on \[.+\]\(https://huggingface.co/papers/{arxiv_id}\)", procedure)),
            bool(re.search(rf"```bibtex\n@misc[^`]+author = {{{author} and [^`]+{arxiv_id}[^`]+}}\n```", citations)),
        ]
        assert found == [tag in tags] * 3, tag
    return card


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_agent_methods_are_cited_and_the_critic_and_episodes_stay_home(tiny, hub):
    plugins = [
        VarianceFilter(top_p=0.9),
        Critic(),
        StepRetrieval(shutil.copytree(digit_steps(), "out/steps", ignore=shutil.ignore_patterns("encoder"))),
    ]
    trainer = play(tiny(), plugins=plugins, max_steps=2, hub_strategy="all_checkpoints", **PUSH | SAVE).trainer
    trainer.push_to_hub()
    card = Path(hub.folder, "README.md").read_text()
    assert [card.count(f"huggingface.co/papers/{paper}") for paper in ("2504.20073", "2604.06268", "2603.03078")] == [
        1
    ] * 3
    secrets = [b"weight:head", b"=== seed", b"555 <answer>2"]
    files = [
        "out/checkpoint-2/trl_ext_state.safetensors",
        "out/episodes/train-000000.txt",
        "out/steps/step_buffer/steps.utf8",
    ]
    assert all(secret in Path(file).read_bytes() for secret, file in zip(secrets, files, strict=True))
    assert not any(secret in hub.received for secret in secrets)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("strategy", CHECKPOINTS)
def test_the_model_arrives_and_nothing_private_does(tiny, hub, strategy, lora):
    planted = ["episodes/1.jsonl", ".vllm_lora/1/adapter", "older/completions/1.parquet", "checkpoint-1/.tmpAb12Cd"]
    planted += ["eval/samples/mine.jsonl", "problems/mine.jsonl", "eval/results.json", "recipe.yaml", ".env"]
    planted += ["my_reward.py", "runs/today/events.out.tfevents.1", "other/config.json", "checkpoint-2/notes.txt"]
    for name in planted:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(CANARY)
    trainer = train(
        tiny(),
        dataset=private_data(),
        plugins=[Replay(), ExternalTraces(), ExpectedImprovement()],
        peft_config=LoraConfig(task_type="CAUSAL_LM") if lora else None,
        model_init_kwargs={"token": TOKEN},
        log_completions=True,
        max_steps=2,
        hub_strategy=strategy,
        **PUSH | SAVE,
    ).trainer

    def assert_published():
        assert assert_cites(hub.folder, *METHODS).data.library_name == ("peft" if lora else "transformers")
        model = PeftModel.from_pretrained(load_model(tiny()), hub.folder) if lora else load_model(hub.folder)
        assert_same_weights(model, trainer.model)
        ids = AutoTokenizer.from_pretrained(hub.folder)(CANARY, return_tensors="pt").input_ids
        assert not torch.equal(model(ids).logits, load_model(tiny())(ids).logits)

    if strategy == "end":
        assert not hub.uploads
    else:
        assert_published()
    trainer.save_model("out/copy")  # which pushes, too
    assert_published()

    assert not leaked(hub)
    adapter = {"adapter_config.json", "adapter_base.json", "adapter_model.safetensors"}
    weights = adapter if lora else {"config.json", "model.safetensors"}
    others = {"README.md", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"}
    published = {path.name for path in hub.folder.iterdir()} - {"generation_config.json"}
    assert published == weights | others | CHECKPOINTS[strategy]
    assert {path.parent.name for path in hub.folder.glob("*/optimizer.pt")} == CHECKPOINTS[strategy]
    naming_the_base = {Path(path).name for path, content in hub.uploads if tiny().encode() in content}
    assert naming_the_base == ({"adapter_config.json"} if lora else set())


def test_stock_trl_uploads_the_token_and_the_prompts_even_after_our_push(tiny, hub):
    build(tiny(), **PUSH).trainer.push_to_hub()
    options = {"dataset": private_data(), "log_completions": True, "max_steps": 2}
    train(tiny(), trainer_class=trl.GRPOTrainer, **options | PUSH | SAVE)
    assert leaked(hub) == {"token", "prompt"}


def test_a_push_in_the_background_is_filtered_too(tiny, hub):
    options = {"dataset": private_data(), "log_completions": True, "max_steps": 2, "plugins": [Replay()]}
    trainer = train(tiny(), **options | PUSH | SAVE | {"push_to_hub": False}).trainer
    trainer.push_to_hub(blocking=False, tags="mine", dataset_name="someone/sums").result()
    card = assert_cites(hub.folder, "repo", "mine")
    assert card.data.datasets == "someone/sums"
    assert not leaked(hub)


@pytest.mark.parametrize(("strategy", "lora"), list(zip(CHECKPOINTS, [False, True, False, True], strict=True)))
def test_the_command(tiny, hub, strategy, lora):
    rows = [{"prompt": f"{CANARY} {n}+1=", "answer": str(n + 1)} for n in range(4)]
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {"method": ["repo", "ei"], "model_name_or_path": tiny(alphabet=TEXT), "dataset_name": "sums.jsonl"}
    recipe |= {"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 8, "max_steps": 2}
    recipe |= {"output_dir": "out", "use_cpu": True, "bf16": False, "log_completions": True, "logging_steps": 1}
    Path("recipe.yaml").write_text(json.dumps(recipe | SAVE | {"use_peft": lora}))
    flags = f"--push_to_hub --hub_model_id {REPO} --hub_token {TOKEN} --hub_strategy {strategy}"
    main(["train", "recipe.yaml", *flags.split()])

    assert not leaked(hub)
    assert_cites(hub.folder, "repo", "ei-advantages")
    weights = "adapter_model.safetensors" if lora else "model.safetensors"
    assert (hub.folder / weights).read_bytes() == Path("out/checkpoint-2", weights).read_bytes()
    assert {path.parent.name for path in hub.folder.glob("*/optimizer.pt")} == CHECKPOINTS[strategy]


@pytest.mark.parametrize("removed", [False, True])
def test_the_card_does_not_name_a_local_base_model(tiny, hub, removed):
    shutil.copytree(tiny(), "secret/project")
    trainer = build("secret/project", **PUSH).trainer
    if removed:
        shutil.rmtree("secret")
    trainer.push_to_hub()
    card = assert_cites(hub.folder)
    assert "fine-tuned version of a local model." in card.text
    assert not re.search("secret|None|These methods", card.content)


def test_a_folders_name_stays_text_in_the_card(tiny):
    trainer = build(tiny(), save_strategy="steps", save_steps=1).trainer
    name = "<img src=x> [a](b) _c_ d_e\n# \x1b[2J"
    trainer.args.output_dir = name
    trainer.train()
    text = Path(name, "README.md").read_text()
    [title] = [line for line in text.splitlines() if line.startswith("# ")]
    assert html.unescape(title) == r"# Model Card for <img src=x> [a](b) _c_ d_e\n# \x1b[2J"
    assert re.findall(r"[<>\[\]_]", title) == ["_"]
    assert "\x1b" not in text


def test_shards_named_adapters_and_a_models_own_code_arrive(tiny, hub):
    shutil.copytree(tiny(), "base")
    Path("base/layers.py").write_text("from transformers import LlamaForCausalLM\n")
    Path("base/mine.py").write_text("from .layers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM): pass\n")
    config = json.loads(Path("base/config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}
    Path("base/config.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").resolve()))
        model = AutoModelForCausalLM.from_pretrained("base", trust_remote_code=True)
    trainer = build(model, **PUSH).trainer
    model.save_pretrained = partial(model.save_pretrained, max_shard_size="20KB")
    trainer.push_to_hub()
    assert {path.name for path in hub.folder.glob("*.py")} == {"mine.py", "layers.py"}
    assert not (hub.folder / "model.safetensors").exists()
    assert_same_weights(AutoModelForCausalLM.from_pretrained(hub.folder, trust_remote_code=False), model)

    build(get_peft_model(load_model(tiny()), LoraConfig(), "named"), **PUSH).trainer.push_to_hub()
    assert (hub.folder / "named/adapter_model.safetensors").exists()


def test_the_card_links_a_base_model_on_the_hub(tiny, hub):
    model = load_model(tiny())
    model.config.name_or_path = "someone/base"
    build(model, processing_class=AutoTokenizer.from_pretrained(tiny()), **PUSH).trainer.push_to_hub()
    card = assert_cites(hub.folder)
    assert card.data.base_model == "someone/base"
    assert "(https://huggingface.co/someone/base)" in card.text


def test_the_card_names_a_users_plugins_once(tiny, hub):
    class Cited(Plugin):
        papers = (Paper("My Method (v2)", "A Title", "A. Author and B. Author", "2401.00001"),)

    class SamePaper(Cited):
        pass

    class Uncited(Plugin):
        pass

    trainer = build(tiny(), plugins=[Cited(), SamePaper(), Uncited()], **PUSH).trainer
    trainer.push_to_hub()
    trainer.push_to_hub()
    text = assert_cites(hub.folder, "my-method-v2").text
    for part in ("- My Method (v2), based on [A Title]", "title = {{A Title}}", "year = {2024}", "- `Uncited`"):
        assert text.count(part) == 1


def test_resuming_from_the_hub(tiny, hub):
    def plugins():
        return [ExternalTraces(), ExpectedImprovement()]

    whole = train(tiny(), plugins=plugins(), max_steps=2, hub_strategy="all_checkpoints", **PUSH | SAVE)
    pulled = str(hub.folder / "checkpoint-1")
    resumed = train(tiny(), resume=pulled, plugins=plugins(), max_steps=2)
    assert len(resumed.batches) == 1
    assert_same_weights(resumed.trainer.model, whole.trainer.model)
    with pytest.raises(InputError, match="Replay cannot be restored"):
        train(tiny(), resume=pulled, plugins=[Replay()], max_steps=2)
