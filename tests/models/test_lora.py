"""LoRA and QLoRA, without vLLM."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from formula import assert_follows_objective
from harness import build, fixed_rollouts, problems, relative_error, train
from methods import FORMULAS, OPTIONS
from peft import PeftModel, get_peft_model
from real_vllm import lora, nf4
from tiny_models import TEXT, load_model
from transformers import AutoModelForCausalLM

from trl_ext import InputError
from trl_ext.cli import main
from trl_ext.models import scoring
from trl_ext.samplers.decoder import DecoderSampler

WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}  # bitsandbytes repacks in blocks of 32 and 64


@pytest.fixture
def fast_paths():
    """Counts the batches of our decoder, and the packed passes."""
    with (
        mock.patch.object(DecoderSampler, "sync", autospec=True, side_effect=DecoderSampler.sync) as decoder,
        mock.patch.object(scoring, "_packed_inputs", wraps=scoring._packed_inputs) as packs,
    ):
        yield decoder, packs


@pytest.fixture
def _processor_that_repacks(monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)


def load_4bit(folder):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4()["quantization_config"])


def layer_kinds(model):
    return {type(module.base_layer).__name__ for module in model.modules() if hasattr(module, "base_layer")}


@pytest.mark.parametrize(("adapter", "load"), [(lora, load_model), (nf4, load_4bit)], ids=["lora", "qlora"])
def test_adapters_take_the_fast_paths_and_follow_the_objective(tiny, fast_paths, adapter, load):
    folder = tiny(**WIDE)
    result = train(folder, max_steps=2, gradient_checkpointing=True, **adapter(), **OPTIONS["combined"]())
    decoder, packs = fast_paths
    assert decoder.call_count == 2
    assert packs.called
    reference = get_peft_model(load(folder), lora()["peft_config"]).train()
    assert layer_kinds(result.trainer.model) == layer_kinds(reference)
    assert_follows_objective(result, reference, **FORMULAS["combined"])


@pytest.mark.parametrize("bf16", ["false", "true"])
@pytest.mark.parametrize("layer", ["Linear", "Linear4bit"])
def test_a_recipes_adapter_takes_the_fast_paths(tiny, fast_paths, layer, bf16):
    Path("r.yaml").write_text(
        f"method: rl_plus\nmodel_name_or_path: {tiny(alphabet=TEXT, **WIDE)}\ndataset_name: word_problems\n"
        f"use_peft: true\nload_in_4bit: {layer == 'Linear4bit'}\nbf16: {bf16}\nlearning_rate: 1.0e-3\n"
        "max_steps: 2\nmax_completion_length: 56\noutput_dir: out\n"
    )
    main(["train", "r.yaml"])
    decoder, packs = fast_paths
    assert decoder.call_count == 2
    assert packs.called
    assert layer_kinds(decoder.call_args.args[0]._model) == {layer}
    saved = PeftModel.from_pretrained(load_model(tiny(alphabet=TEXT, **WIDE)), "out")
    assert all(weight.any() for name, weight in saved.named_parameters() if "lora_B" in name)


@pytest.mark.usefixtures("_processor_that_repacks")
def test_evaluation_leaves_4_bit_gradients_unchanged(tiny):
    def run(**options):
        return train(tiny(**WIDE), max_steps=2, rollout_func=fixed_rollouts(), **nf4(), **options)

    evaluated = run(eval_dataset=problems(), eval_strategy="steps", eval_steps=1)
    assert sum("eval_reward" in log for log in evaluated.trainer.state.log_history) == 2
    assert relative_error(evaluated.gradients[1], run().gradients[1]) < 1e-5


def test_4_bit_weights_that_were_repacked_beforehand_are_refused(tiny):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    model = load_4bit(tiny(**WIDE))
    weight = model.model.layers[0].mlp.up_proj.weight  # as trying the model out does, on some processors
    weight.data, weight.quant_state = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(InputError, match="Load the model again"):
        build(model, **lora())


def test_100_syncs_leave_bfloat16_base_weights_alone(tiny, monkeypatch):
    """TRL's own sync runs, into an engine that only keeps what it is sent."""
    engine, sent = mock.Mock(), []
    runner = engine.llm_engine.model_executor.driver_worker.model_runner
    runner.reload_weights = lambda weights_iterator, **_: sent.append(copy.deepcopy(dict(weights_iterator)))
    monkeypatch.setattr("trl.generation.vllm_generation.LLM", lambda **_: engine, raising=False)
    monkeypatch.setattr("trl.generation.vllm_generation.is_vllm_available", lambda min_version=None: not min_version)
    monkeypatch.setattr("trl.generation.vllm_generation.ensure_master_addr_port", lambda: None)
    options = {"use_vllm": True, "rollout_func": fixed_rollouts(), "gradient_accumulation_steps": 1, "max_steps": 100}
    with mock.patch.dict("os.environ"):
        result = train(tiny(), model_init_kwargs={"dtype": "bfloat16"}, **options, **lora())

    base = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.bfloat16)
    name = "model.layers.0.mlp.up_proj.weight"
    assert len(sent) == 100
    assert torch.equal(sent[0][name], base.get_parameter(name))
    assert not torch.equal(sent[-1][name], base.get_parameter(name))
    trained = result.trainer.model.eval()
    frozen = {
        n.replace(".base_layer", ""): p for n, p in trained.get_base_model().named_parameters() if "lora_" not in n
    }
    torch.testing.assert_close(frozen, dict(base.named_parameters()), rtol=0, atol=0)

    result.trainer.save_model("saved")
    ids = torch.arange(4, 16)[None]
    assert torch.equal(PeftModel.from_pretrained(base, "saved")(ids).logits, trained(ids).logits)
