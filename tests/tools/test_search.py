"""Corpora, the cache, and search with nothing to start."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from tiny_encoder import tiny_encoder  # noqa: F401

from trl_ext.errors import InputError
from trl_ext.tools.cache import cached
from trl_ext.tools.corpus import Passage, read_corpus
from trl_ext.tools.encoder import Encoder
from trl_ext.tools.nearest import nearest
from trl_ext.tools.search import NO_RESULTS, BM25Search, DenseSearch

ROWS = [
    {"title": "Apollo 8", "text": "It orbited the Moon."},
    {"title": "Apollo 9", "text": "It orbited the Earth."},
    {"title": "Café", "text": "A shop that sells coffee."},
    {"title": "Danube", "text": "A river that flows through Vienna."},
]
PASSAGES = [Passage(**row) for row in ROWS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def encoder(request):
    return request.getfixturevalue("tiny_encoder")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.jsonl", "\n".join(LINES * 2)),
        ("windows.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("lines.json", "\n".join(LINES)),
        ("array.json", json.dumps(ROWS, indent=2)),
        ("capitals.json", json.dumps([{"Title": p.title, "Text": p.text} for p in PASSAGES])),
        ("r1.json", json.dumps([{"id": 1, "contents": f'"{p.title}"\n{p.text}'} for p in PASSAGES])),
        ("hotpot.json", json.dumps([{"context": [[p.title, p.text.split()] for p in PASSAGES]}] * 2)),
        (
            "musique.json",
            json.dumps([{"paragraphs": [{"title": p.title, "paragraph_text": p.text} for p in PASSAGES]}]),
        ),
    ],
    ids=lambda value: value[:14],
)
def test_files_give_their_distinct_passages(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_corpus(name) == PASSAGES


def test_other_corpora(tmp_path, caplog):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "c.parquet")
    assert read_corpus(tmp_path / "c.parquet") == read_corpus(Dataset.from_list(ROWS)) == PASSAGES
    assert read_corpus([{"context": {"title": ["A"], "sentences": [["b.", " c."]]}}]) == [Passage("A", "b. c.")]
    assert read_corpus([{"contents": "one line"}, {"title": 1984, "text": "x\ud83d"}]) == [
        Passage("", "one line"),
        Passage("1984", "x?"),
    ]
    assert read_corpus(["a", " ", {"text": None}]) == [Passage("", "a")]
    assert "2 rows of the corpus have no text and are left out; the first is row 1" in caplog.text


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ([], "no passages"),
        (["a", {"body": "b"}], r"row 1 .*\['body'\].*`text`"),
        ([3], "row 0"),
        ([{"text": {"en": "a"}}], "where text should be"),
        (DatasetDict(train=Dataset.from_list(ROWS)), "one split"),
        (Dataset.from_list(ROWS).to_pandas(), "DataFrame"),
        (["the"], "no words"),
        ("absent.jsonl", "no file"),
        ("cut.jsonl", "line 2"),
        ("cut.parquet", "Cannot read cut.parquet"),
        ("cut.csv", "save it as"),
    ],
)
def test_an_unusable_corpus_is_refused(tmp_path, corpus, message):
    for suffix in ("jsonl", "parquet", "csv"):
        (tmp_path / f"cut.{suffix}").write_text(LINES[0] + "\n" + LINES[1][:20])
    with pytest.raises(InputError, match=message):
        BM25Search(corpus)


@pytest.mark.parametrize("name", ["hotpotqa_train.json", "musique_train.json"])
def test_real_questions_find_their_evidence(samples, name):
    search, rows = BM25Search(samples / name), json.loads((samples / name).read_bytes())
    found = 0
    for row in rows:
        titles = [title for title, _ in row.get("supporting_facts", [])]
        titles += [paragraph["title"] for paragraph in row.get("paragraphs", []) if paragraph["is_supporting"]]
        found += any(f"(Title: {title.strip()})" in search(row["question"]) for title in titles)
    assert found >= len(rows) / 2  # chance would give about 2%


def test_bm25_ranks_and_formats():
    search = BM25Search(ROWS)
    assert search("apollo 9") == (
        "Doc 1 (Title: Apollo 9) It orbited the Earth.\nDoc 2 (Title: Apollo 8) It orbited the Moon."
    )
    assert search("CAFE\u0301") == "Doc 1 (Title: Café) A shop that sells coffee."
    assert BM25Search(ROWS, k=1)("apollo") == "Doc 1 (Title: Apollo 8) It orbited the Moon."
    assert {search(query) for query in ("", " \n", "?!", "the", "zebra")} == {NO_RESULTS}


def test_search_can_be_given_to_trl_as_a_tool():
    from transformers.utils import get_json_schema

    schema = get_json_schema(BM25Search(ROWS).search)["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("search", ["query"])


def test_dense_search_from_many_threads(encoder):
    search = DenseSearch(ROWS, 2, encoder)
    queries = [f"{PASSAGES[i % 4].contents}{i}" for i in range(128)]
    with ThreadPoolExecutor(128) as pool:
        results = list(pool.map(search, queries))
    for i, result in enumerate(results):
        first, _ = result.split("\n")
        assert first == f"Doc 1 (Title: {PASSAGES[i % 4].title}) {PASSAGES[i % 4].text}"
    assert search(" ? ") == NO_RESULTS


def test_the_encoder_loads_whole_in_a_sharded_run(encoder, monkeypatch):
    from transformers import PreTrainedModel
    from transformers.integrations import deepspeed

    class Zero3:
        def is_zero3(self):
            return True

    def sharding():
        return deepspeed.is_deepspeed_zero3_enabled(), os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING")

    seen, post_init = [], PreTrainedModel.post_init
    monkeypatch.setattr(PreTrainedModel, "post_init", lambda self: (seen.append(sharding()), post_init(self)))
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", Zero3)
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    Encoder(encoder)
    assert (seen, sharding()) == ([(False, None)], (True, "true"))


@pytest.mark.slow
def test_minilm_finds_a_passage_without_a_shared_word():
    assert DenseSearch(ROWS, k=1)("Austrian waterway").startswith("Doc 1 (Title: Danube)")


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 6), st.integers(1, 16), st.booleans())
def test_nearest_equals_a_stable_sort(seed, count, k, chunk, restricted):
    generator = torch.Generator().manual_seed(seed)
    keys, queries = (torch.randint(-2, 3, (rows, 3), generator=generator).float() for rows in (count, 5))  # many ties
    rows = [row for row in range(count) if not restricted or torch.rand((), generator=generator) < 0.5]
    among = torch.tensor(rows, dtype=torch.long) if restricted else None
    expected = [sorted(rows, key=lambda row: -scores[row])[:k] for scores in (queries @ keys.T).tolist()]
    assert nearest(keys, queries, k, among, chunk) == expected


@pytest.mark.parametrize("bound", [{"size": 2}, {"characters": 5}])
def test_the_cache_forgets_the_least_recently_used(bound):
    calls = []
    double = cached(lambda query: calls.append(query) or query * 2, **bound)
    assert [double(query) for query in "abacab"] == ["aa", "bb", "aa", "cc", "aa", "bb"]
    assert calls == list("abcb")


def test_threads_share_one_run_and_errors_are_not_kept():
    calls, together = [], threading.Barrier(32)

    @cached
    def search(query):
        calls.append(query)
        time.sleep(0.1)
        if len(calls) == 1:
            raise OSError("once")
        return query.upper()

    def ask(query):
        together.wait()
        return search(query=query)

    with pytest.raises(OSError, match="once"):
        search(query="a")
    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(ask, "a" * 32)) == {"A"}
    assert (calls, search.__name__) == (["a", "a"], "search")


def test_a_search_starts_no_jax_and_leaves_it_importable():
    program = "import sys; from trl_ext.tools import BM25Search; assert 'cats' in BM25Search(['cats'])('cats')"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'jax' not in sys.modules; import jax"], check=True)
