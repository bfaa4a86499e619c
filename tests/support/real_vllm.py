"""Runs real vLLM on a CPU, in this process or as a server, on loopback only."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from harness import free_port
from peft import LoraConfig
from small_envs import action_logps
from tiny_models import load_model
from transformers import BitsAndBytesConfig

SIZES = {"hidden_size": 128, "head_dim": 32}  # the smallest that vLLM's CPU kernels take
COLOCATED = {"use_vllm": True, "vllm_max_model_length": 1024, "max_steps": 3}
EXACT = {"enforce_eager": True, "dtype": "float32", "kv_cache_memory_bytes": 2**27}
LARGEST_GAP = 1e-4
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",  # even an eager engine compiles a few helpers, which takes longer than they save
}


def lora(**options):
    return {"peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options)}


def nf4():
    return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), **lora()}


def served_by(url):
    """Without CUDA, a server can be sent adapters only."""
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url, "max_steps": 3, **lora()}


def gaps(result):
    return [log["sampling/gap"] for log in result.logs]


@contextmanager
def exact_engines():
    """Colocated engines start fast and compute in float32. Afterwards they shut down, as they would at exit."""
    from trl.generation import vllm_generation

    make, engines = partial(vllm_generation.LLM, **EXACT), []

    def start(**options):
        engines.append(make(**options))
        return engines[-1]

    environment = ENVIRONMENT | {"MASTER_PORT": os.environ.get("MASTER_PORT") or str(free_port())}
    with mock.patch.dict(os.environ, environment), mock.patch.object(vllm_generation, "LLM", start):
        try:
            with torch.compiler.set_stance("force_eager"):  # this process has read the variable already
                yield
        finally:
            for engine in engines:
                engine.llm_engine.engine_core.shutdown()


def note_requests(trainer):
    """A list that gains the prompts of each call to the trainer's colocated engine."""
    engine, requests = trainer.vllm_generation.llm, []
    generate = engine.generate

    def noting(prompts, **options):
        requests.append([prompt["prompt_token_ids"] for prompt in prompts])
        return generate(prompts, **options)

    engine.generate = noting
    return requests


def launch_two_processes(*arguments, script="vllm_processes.py"):
    launch = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}".split()
    command = [sys.executable, *launch, Path(__file__).with_name(script), *arguments]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=400)


@contextmanager
def real_server(model, log):
    import requests

    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 8"
    flags += f" --max-loras 2 --max-model-len 256 --enforce-eager --dtype float32 --kv-cache-memory-bytes {2**27}"
    # `vllm serve` looks for the metadata of a package named `vllm`, which the CPU build is not.
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model, *flags.split()]
    environment = os.environ | ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 400
    try:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                if requests.get(f"{url}/health", timeout=60).ok:
                    break
            time.sleep(0.5)
        else:
            raise RuntimeError(f"The vLLM server did not start:\n{log.read_text()[-5000:]}")
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its engine and worker
        process.wait()


def assert_each_turn_follows_its_own_history(model):
    """Reads what `vllm_processes.py` saved."""
    episodes = torch.load("episodes0.pt", weights_only=False)
    assert [int(episode.turn_rewards.count_nonzero()) for episode in episodes] == [1, 1, 3, 3]
    assert len({episode.prompt_ids for episode in episodes}) == 4
    for episode in episodes:
        gap = episode.sampler_logps[episode.action_mask] - action_logps(load_model(model), episode)[0]
        assert gap.abs().max() < LARGEST_GAP
    return episodes
