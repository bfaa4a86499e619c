"""A two-layer Llama with a hand-written vocabulary, and supervised training for it."""

import re
from itertools import chain

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def untrained(tokens):
    """The model and its tokenizer, which splits a text into the longest `tokens` that match."""
    backend = Tokenizer(models.WordLevel({t: i for i, t in enumerate(["<pad>", "<eos>", *tokens])}, "<pad>"))
    pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(pattern), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, **sizes)), tokenizer


def teach(model, tokenizer, batches, learning_rate):
    """One step a batch, at a rate that falls to 0. A lesson is a list of texts: given, learnt, given, learnt, ..."""
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    texts = list({text for lessons in batches for lesson in lessons for text in lesson})
    encoded = dict(zip(texts, tokenizer(texts, add_special_tokens=False)["input_ids"], strict=True))
    for lessons in batches:
        rows = [_labelled([encoded[text] for text in lesson]) for lesson in lessons]
        ids = pad_sequence([ids for ids, _ in rows], batch_first=True)
        labels = pad_sequence([labels for _, labels in rows], batch_first=True, padding_value=-100)
        model(ids.to(model.device), labels=labels.to(model.device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _labelled(parts):
    labels = [ids if place % 2 else [-100] * len(ids) for place, ids in enumerate(parts)]
    return torch.tensor([*chain(*parts)]), torch.tensor([*chain(*labels)])


def exact(completions, answer, **_):
    return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]
