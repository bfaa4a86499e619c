"""A small random sentence encoder that reads characters. Use it with `from tiny_encoder import tiny_encoder`."""

import string

import numpy as np
import pytest
import torch


def save_encoder(folder, seed=0, positions=512, width=32):
    """Saves the encoder and returns its name. Like MiniLM, it is set to read half of its positions."""
    from sentence_transformers import SentenceTransformer
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    tokens = ["<pad>", "<unk>", *string.printable]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = BertModel(BertConfig(vocab_size=len(tokens), max_position_embeddings=positions, **sizes))
        draws = np.random.RandomState(seed)  # its stream never changes, so stored buffers keep matching
        for name, weight in sorted(model.named_parameters()):
            if weight.ndim == 2:
                scale = 1.0 if "word_embeddings" in name else 0.3 if "position" in name else 0.05
                weight.copy_(torch.from_numpy(draws.normal(0, scale, weight.shape)))
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>").save_pretrained(folder)
        encoder = SentenceTransformer(str(folder), device="cpu")  # adds mean pooling
    encoder.max_seq_length = positions // 2
    encoder.save(str(folder), create_model_card=False)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))
