import random
from collections import Counter
from contextlib import nullcontext
from itertools import product

import pytest
import torch
import trl
from formula import assert_follows_objective, token_logps
from harness import Row, problems, train
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scripted import decode
from tiny_models import ARCHITECTURES, EOS, load_model

from trl_ext.models.support import PACKABLE_MODEL_TYPES
from trl_ext.samplers import cpu_linear, decoder, kv_cache, shared_prefix_cache
from trl_ext.samplers.decoder import DecoderSampler
from trl_ext.samplers.logits_processor import LogitsProcessor
from trl_ext.samplers.protocol import Request, Stops


def assert_greedy_equals_generate(model, prompts, stop_ids, limit):
    samples = decode(model, prompts, limit, stop_ids, scoring_temperature=0.7, greedy=True)
    for prompt, sample in zip(prompts, samples, strict=True):
        ids = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": limit, "eos_token_id": stop_ids}
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
        assert sample.token_ids == expected
        logps = token_logps(model, Row(prompt, expected, 0.0, {}), 0.7)
        torch.testing.assert_close(torch.tensor(sample.old_logps), logps.detach(), atol=1e-4, rtol=1e-4)
    return samples


@pytest.mark.parametrize("architecture", PACKABLE_MODEL_TYPES)
def test_greedy_equals_generate(tiny, architecture, monkeypatch):
    monkeypatch.setattr(kv_cache, "GROWTH_COLUMNS", 3)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 12)
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(2, 17, (n,), generator=generator).tolist() for n in (3, 14, 1, 7, 9, 2, 5, 11, 4, 6)]
    samples = assert_greedy_equals_generate(load_model(tiny(architecture)), prompts + prompts[:2], [EOS, 6, 9, 12], 14)
    assert len({len(sample.token_ids) for sample in samples}) > 1, "rows must leave at different times"


@given(prompts=st.lists(st.lists(st.integers(2, 16), min_size=1, max_size=9), min_size=1, max_size=4))
def test_any_batch_of_prompts(tiny, prompts):
    assert_greedy_equals_generate(load_model(tiny("qwen2")), prompts, [EOS, 6], 6)


@pytest.mark.parametrize("architecture", PACKABLE_MODEL_TYPES)
def test_rows_that_share_a_prompt_see_only_their_own_tokens(tiny, architecture, monkeypatch):
    built, build = [], decoder.SharedPrefixCache
    monkeypatch.setattr(
        decoder, "SharedPrefixCache", lambda *arguments: built.append(arguments[2]) or build(*arguments)
    )
    rng = random.Random(0)
    sizes = {60: 11, 45: 8, 52: 7, 3: 1}
    prompts = [p for length, size in sizes.items() for p in [rng.choices(range(2, 17), k=length)] * size]
    rng.shuffle(prompts)
    model = load_model(tiny(architecture))
    requests = {row: Request(prompt, 1 + row % 9, Stops(frozenset())) for row, prompt in enumerate(prompts)}
    samples = DecoderSampler(model, LogitsProcessor()).answer(requests).values()

    has_window = "sliding_window" in ARCHITECTURES[architecture]
    assert [sorted(map(len, slots)) for slots in built] == ([] if has_window else [[1, 3, 7, 8, 8]])
    assert [len(sample.token_ids) for sample in samples] == [request.max_tokens for request in requests.values()]
    for prompt, sample in zip(prompts, samples, strict=True):
        expected = token_logps(model, Row(prompt, sample.token_ids, 0, {}), 1.0)
        torch.testing.assert_close(torch.tensor(sample.old_logps), expected, atol=1e-4, rtol=0)


def test_a_shared_cache_lets_go_of_finished_rows(tiny, monkeypatch):
    scores, attention = [], torch.nn.functional.scaled_dot_product_attention

    def counting(query, key, *others, **options):
        scores.append(query.shape[:3].numel() * key.size(2))
        return attention(query, key, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    model, rng = load_model(tiny()), random.Random(0)
    prompts = [p for _ in range(3) for p in [rng.choices(range(2, 17), k=50)] * 8]
    limits = [20 if row == 13 else rng.randint(1, 12) for row in range(24)]
    requests = {row: Request(prompts[row], limits[row], Stops(frozenset())) for row in range(24)}
    samples = DecoderSampler(model, LogitsProcessor()).answer(requests)
    assert scores[-1] == model.config.num_attention_heads * (50 + 19)
    for row, sample in samples.items():
        expected = token_logps(model, Row(prompts[row], sample.token_ids, 0, {}), 1.0)
        torch.testing.assert_close(torch.tensor(sample.old_logps), expected, atol=1e-4, rtol=0)


def test_prompts_are_shared_only_where_the_cache_halves():
    def is_shared(prompt_length, size, steps):
        spans = {row: range(row // size, row // size + prompt_length) for row in range(32)}
        return shared_prefix_cache.prefix_slots(spans, steps) is not None

    assert is_shared(225, 8, 63)
    assert not is_shared(225, 8, 511)
    assert not is_shared(225, 1, 63)


@pytest.mark.slow
def test_greedy_equals_generate_on_a_real_model():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "What is 12 + 30?", "Name a large French city.")]
    prompts = AutoTokenizer.from_pretrained(name).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert_greedy_equals_generate(load_model(name), prompts, [2], 32)


def test_greedy_training_samples_what_stock_does(tiny):
    options = {"generation_kwargs": {"do_sample": False}}
    options["peft_config"] = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock, ours = train(tiny(), trainer_class=trl.GRPOTrainer, **options), train(tiny(), **options)
    assert [row.completion for row in ours.batches[0]] == [row.completion for row in stock.batches[0]]


def exact_distribution(model, tokens, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    probs = (model(torch.tensor([tokens])).logits[0, -1].double() / temperature).softmax(-1).tolist()
    ranked = sorted(enumerate(probs), key=lambda item: -item[1])[: top_k or None]
    total, mass, kept = sum(p for _, p in ranked), 0.0, {}
    for token, p in ranked:
        if mass < top_p * total and p >= min_p * ranked[0][1]:
            kept[token] = p
        mass += p
    return {token: p / sum(kept.values()) for token, p in kept.items()}


def chi_square_p_value(counts, probabilities):
    total = sum(counts.values())
    assert set(counts) <= set(probabilities), "an impossible outcome was drawn"
    cells = [(counts[key], total * p) for key, p in probabilities.items() if total * p >= 5]
    rest = (total - sum(seen for seen, _ in cells), total - sum(expected for _, expected in cells))
    cells += [rest] if rest[1] > 1e-3 else []
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    return float(torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(statistic / 2)))


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 1.0}, {"temperature": 0.6, "top_k": 5}, {"temperature": 1.4, "top_p": 0.8, "min_p": 0.3}],
    ids=str,
)
def test_training_samples_the_exact_distribution(tiny, sampling):
    size = {"num_generations": 4000, "per_device_train_batch_size": 4000, "gradient_accumulation_steps": 2}
    result = train(tiny(), dataset=problems().take(2), score=lambda *_: 0, max_completion_length=2, **size, **sampling)
    model = load_model(tiny())
    for rows in (result.batches[0][:4000], result.batches[0][4000:]):

        def sequences(prompt=rows[0].prompt, **changes):
            joint = {}
            for first, p in exact_distribution(model, prompt, **sampling | changes).items():
                seconds = exact_distribution(model, [*prompt, first], **sampling | changes)
                joint |= {(EOS,): p} if first == EOS else {(first, second): p * q for second, q in seconds.items()}
            return joint

        counts = Counter(tuple(row.completion) for row in rows)
        assert chi_square_p_value(counts, sequences()) > 1e-3
        assert chi_square_p_value(counts, sequences(temperature=sampling["temperature"] * 1.3)) < 1e-3


def test_draws_across_vocabulary_blocks():
    torch.manual_seed(0)
    probabilities = {a + b: 0.0 for a, b in product((0, 255, 511), (0, 1, 88))}
    probabilities = {token: (rank + 1) / 45 for rank, token in enumerate(probabilities)}
    logits = torch.full((600,), -torch.inf)
    logits[list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    tokens, _, entropies = LogitsProcessor()(logits.expand(20000, -1))
    assert chi_square_p_value(Counter(tokens.tolist()), probabilities) > 1e-3
    assert entropies.isfinite().all()


def test_prompts_are_prefilled_once_and_finished_rows_leave(tiny):
    torch.manual_seed(0)
    model, sizes = load_model(tiny()), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    samples = decode(model, [[4, 5, 6]] * 8 + [[7] * 10] * 8, 30, [EOS, 5])
    lengths = [len(sample.token_ids) for sample in samples]
    assert sizes == [13] + [sum(length > step for length in lengths) for step in range(1, max(lengths))]


def test_dropout_is_off_while_sampling_and_back_after(tiny):
    model = load_model(tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5))
    (quiet,), (training,) = (decode(model.train(mode), [[4, 5, 6]], 8, [EOS], greedy=True) for mode in (False, True))
    assert (quiet.token_ids, quiet.old_logps.tolist()) == (training.token_ids, training.old_logps.tolist())
    assert all(module.training for module in model.modules())


def test_frozen_weights_are_cast_once_under_autocast(tiny):
    model = load_model(tiny()).requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile(record_shapes=True) as profile:
        decode(model, [[4, 5, 6]], 10)
    casts = [
        event for event in profile.events() if event.name == "aten::_to_copy" and event.input_shapes[0] == [32, 48]
    ]
    assert len(casts) == model.config.num_hidden_layers
    assert not any(weight.requires_grad for weight in model.parameters())


def test_completions_stop_at_the_context(tiny, caplog):
    result = train(tiny("gpt2", context=16))
    assert max(len(row.prompt + row.completion) for row in result.batches[0]) == 16
    assert "context of 16 tokens" in caplog.text


def test_unimplemented_settings_are_left_to_generate(tiny, caplog):
    result = train(tiny(), generation_kwargs={"min_new_tokens": 10})
    assert {len(row.completion) for row in result.batches[0]} == {10}
    assert "does not implement `min_new_tokens`" in caplog.text


def test_the_models_own_generation_config_counts(tiny):
    model = load_model(tiny())
    model.generation_config.suppress_tokens = list(range(5, 17))
    assert max(token for row in train(model).batches[0] for token in row.completion) < 5


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen2", "mistral"])
@pytest.mark.parametrize("seed", range(3))
def test_later_turns_see_their_whole_history_and_forward_each_token_once(tiny, monkeypatch, architecture, seed):
    monkeypatch.setattr(kv_cache, "GROWTH_COLUMNS", 3)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 12)
    model, rng = load_model(tiny(architecture)), random.Random(seed)
    forwarded = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: forwarded.append(inputs[0].numel()))

    def text(shortest):
        return [rng.randrange(4, 17) for _ in range(rng.randint(shortest, 14))]

    sampler, turns, final = DecoderSampler(model, LogitsProcessor()), [], {}
    contexts = {row: text(3) for row in (7, 2, 4, 9, 0, 5)}
    while contexts:
        requests = {r: Request(c, rng.randint(1, 6), Stops(frozenset([EOS])), False) for r, c in contexts.items()}
        samples = sampler.answer(requests)
        turns += [(contexts[row], sample) for row, sample in samples.items()]
        final |= {row: contexts[row] + sample.token_ids for row, sample in samples.items()}
        contexts = {row: final[row] + text(0) for row in contexts if rng.random() < 0.7}

    assert len(turns) > 6
    assert sum(forwarded) == sum(len(tokens) - 1 for tokens in final.values())
    for context, sample in turns:
        expected = token_logps(model, Row(context, sample.token_ids, 0, {}), 1.0)
        torch.testing.assert_close(torch.tensor(sample.old_logps), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt_neox", "qwen3_moe"])
def test_prepared_weights_follow_each_update_and_an_adapter(tiny, architecture, monkeypatch):
    products = []
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 1)
    product = cpu_linear._product
    monkeypatch.setattr(cpu_linear, "_product", lambda *inputs: products.append(1) or product(*inputs))
    adapter = LoraConfig(target_modules=r".*(q_proj|query_key_value)", init_lora_weights=False)
    for peft_config in (None, adapter):
        # With two updates a generation, the loss takes its old log-probs from the decoder.
        options = {"peft_config": peft_config, "num_iterations": 2, "max_steps": 4, "router_aux_loss_coef": 0.0}
        result = train(tiny(architecture), **options)
        model = load_model(tiny(architecture))
        assert_follows_objective(result, get_peft_model(model, adapter) if peft_config else model)
    assert bool(products) == torch.backends.cpu.get_cpu_capability().startswith("AVX")


BY_PARAMETER = {"target_parameters": ["mlp.down_proj.weight"]}


@pytest.mark.parametrize(
    "options",
    [{"use_rslora": True, "lora_dropout": 0.5}, {"use_dora": True}, {"lora_bias": True}, BY_PARAMETER],
    ids=str,
)
@pytest.mark.parametrize("is_disabled", [False, True])
def test_prepared_weights_give_each_kind_of_adapter_its_own_output(tiny, monkeypatch, options, is_disabled):
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 1)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=3, **options)
    model = get_peft_model(load_model(tiny("qwen2")), config).eval()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with model.disable_adapter() if is_disabled else nullcontext():
        assert_greedy_equals_generate(model, [[4, 5, 6], [7, 8]], [EOS], 10)
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
