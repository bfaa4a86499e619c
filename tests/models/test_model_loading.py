"""What training saves loads again as the model that was trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from harness import build, train
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_models import EOS, TEMPLATE, load_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig
from vision_wrappers import save_wrapper

from trl_ext import InputError, evaluate
from trl_ext.cli import main

PROMPTS = [f"{n}+{n * n}=" for n in range(6)]


def lora(**options):
    """It starts far from its base, as if it had been trained for long."""
    settings = {"target_modules": ["q_proj", "v_proj", "up_proj"], "init_lora_weights": False, "lora_alpha": 32}
    return LoraConfig(task_type="CAUSAL_LM", **settings | options)


def evaluated_replies(folder, prompts=PROMPTS, **options):
    replies = []

    def keep(completion_ids, **_):
        replies.extend(completion_ids)
        return [0.0] * len(completion_ids)

    settings = {"temperature": 0, "num_samples": 1, "max_completion_length": 6, "dtype": "float32"}
    evaluate(folder, [{"prompt": prompt, "answer": "1"} for prompt in prompts], reward=keep, **settings | options)
    return replies


def generated_replies(model, prompts=PROMPTS):
    ids = map(make_tokenizer().encode, prompts)
    greedy = {"do_sample": False, "max_new_tokens": 6}
    return [model.eval().generate(torch.tensor([each]), **greedy)[0, len(each) :].tolist() for each in ids]


def saved_by_the_trainer(model, trains=False, **options):
    trainer = build(model, **{"processing_class": make_tokenizer(), "gradient_accumulation_steps": 1} | options).trainer
    if trains:
        trainer.train()
    trainer.save_model("saved")
    return trainer.model


@pytest.mark.parametrize(
    ("model_type", "auto_class", "has_adapter"),
    [
        ("qwen3_5", None, True),
        ("qwen3_5", None, False),
        ("qwen3_5", AutoModelForCausalLM, True),
        ("gemma3", None, True),
    ],
)
def test_a_trained_vision_wrapper_is_the_one_evaluated(model_type, auto_class, has_adapter):
    base = save_wrapper("base", model_type)
    options = {"peft_config": lora()} if has_adapter else {"learning_rate": 5.0}
    trained = saved_by_the_trainer(auto_class.from_pretrained(base) if auto_class else base, trains=True, **options)
    untrained = AutoModelForImageTextToText.from_pretrained(base)
    assert evaluated_replies("saved") == generated_replies(trained) != generated_replies(untrained)


@pytest.mark.parametrize(
    ("is_wrapper", "options"),
    [
        (False, {}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"target_modules": ["embed_tokens", "q_proj"]}),
        (False, {"trainable_token_indices": [18]}),
        (True, {}),
    ],
)
def test_an_adapter_keeps_its_added_tokens(tiny, is_wrapper, options):
    base = save_wrapper("base", "qwen3_5") if is_wrapper else tiny()
    model = (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(base)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list("abcdefghijklmnopqrstuvwxyz"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained = saved_by_the_trainer(model, peft_config=lora(**options), processing_class=tokenizer)
    replies = evaluated_replies("saved")
    assert replies == generated_replies(trained)
    assert max(map(max, replies)) >= len(make_tokenizer())


def test_an_adapter_keeps_its_template_stop_tokens_and_rotary_settings(tiny):
    rope = {"rope_type": "linear", "factor": 8.0, "rope_theta": 10000.0}
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny(), rope_parameters=rope), make_tokenizer()
    model.generation_config.eos_token_id = [EOS, 5, 6, 7]
    tokenizer.chat_template = f"77{TEMPLATE}"
    trained = saved_by_the_trainer(model, peft_config=lora(), processing_class=tokenizer)
    replies = evaluated_replies("saved", [[{"role": "user", "content": prompt}] for prompt in PROMPTS])
    assert replies == generated_replies(trained, [f"77<turn>{prompt}<eos><turn>" for prompt in PROMPTS])
    assert any(len(reply) < 6 and reply[-1] != EOS for reply in replies)


def test_a_qlora_adapter_is_evaluated_on_its_quantized_base(tiny):
    base, four_bits = tiny(hidden_size=64, intermediate_size=64), BitsAndBytesConfig(load_in_4bit=True)
    trained = saved_by_the_trainer(base, peft_config=lora(), quantization_config=four_bits)
    assert evaluated_replies("saved") == generated_replies(trained)
    with pytest.raises(InputError, match=r"vLLM cannot serve .* \(QLoRA\)"):
        evaluated_replies("saved", use_vllm=True)
    Path("saved/adapter_base.json").unlink()
    assert evaluated_replies("saved") != generated_replies(trained)


@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"use_dora": True}, {"bias": "all"}])
def test_what_vllm_would_leave_out_is_refused_by_name(tiny, options):
    get_peft_model(load_model(tiny("qwen2")), lora(**options)).save_pretrained("saved")
    with pytest.raises(InputError, match=f"vLLM cannot serve .*{next(iter(options))}"):
        evaluated_replies("saved", use_vllm=True)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 16}])
def test_an_adapter_on_another_base_is_an_error(tiny, other):
    get_peft_model(load_model(tiny()), lora()).save_pretrained("saved")
    file = Path("saved/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": tiny(**other)}))
    with pytest.raises(InputError, match="do not match its base"):
        evaluated_replies("saved")


def test_a_model_that_lacks_a_weight_is_an_error(tiny):
    shutil.copytree(tiny(), "saved")
    weights = load_file("saved/model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, "saved/model.safetensors")
    with pytest.raises(InputError, match=r"1 are missing .*up_proj"):
        evaluated_replies("saved")


def test_training_goes_on_from_an_adapters_folder(tiny):
    first = saved_by_the_trainer(tiny(), peft_config=lora(modules_to_save=["lm_head"]))
    again = train("saved", model_init_kwargs={"attn_implementation": "eager"})
    saved = {name: weight for name, weight in first.named_parameters() if weight.requires_grad}
    assert again.gradients[0].keys() == saved.keys()
    torch.testing.assert_close({name: again.weights[0][name] for name in saved}, saved, rtol=0, atol=0)
    model = again.trainer.model
    assert (model.config._attn_implementation, model.active_peft_config.base_model_name_or_path) == ("eager", tiny())


def test_a_recipe_trains_on_from_an_adapter_and_resumes(tiny):
    saved_by_the_trainer(tiny(), peft_config=lora())
    Dataset.from_list([{"question": f"{n}+1=", "answer": str(n + 1)} for n in range(8)]).to_json("sums.jsonl")
    Path("r.yaml").write_text("model_name_or_path: saved\ndataset_name: sums.jsonl\nmax_completion_length: 2\n")
    for steps in ("1", "2"):
        main(["train", "r.yaml", "--output_dir", "more", "--max_steps", steps, "--resume_from_checkpoint", "auto"])
    assert json.loads(Path("more/adapter_config.json").read_text())["base_model_name_or_path"] == tiny()
    assert Path("more/checkpoint-2/adapter_model.safetensors").exists()


@pytest.mark.parametrize("has_adapter", [True, False])
def test_a_model_is_saved_although_its_sampling_defaults_conflict(tiny, has_adapter):
    defaults = Path(shutil.copytree(tiny(), "base"), "generation_config.json")
    defaults.write_text(json.dumps({"eos_token_id": EOS, "temperature": 0.9, "top_p": 0.6}))
    trained = saved_by_the_trainer("base", trains=True, peft_config=lora() if has_adapter else None)
    assert evaluated_replies("saved") == generated_replies(trained)
