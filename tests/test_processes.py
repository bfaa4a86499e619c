import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from formula import assert_follows_objective, leads_with_trace, newest
from harness import relative_error
from tiny_models import load_model
from two_processes import FIXED, SAMPLED

from trl_ext import ExternalTraces, Replay


def test_two_processes_make_the_objectives_gradient(tiny):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    script = Path(__file__).with_name("two_processes.py")
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    subprocess.run([sys.executable, *launch, script, tiny()], check=True, timeout=400, env=environment)
    first, second = (torch.load(f"process{index}.pt", weights_only=False) for index in range(2))

    for name, options in SAMPLED.items():
        batches, weights, gradients, args = first[name]
        assert args.world_size == 2
        whole = [mine + theirs for mine, theirs in zip(batches, second[name][0], strict=True)]
        result = SimpleNamespace(
            batches=whole, weights=weights, gradients=gradients, trainer=SimpleNamespace(args=args)
        )
        plugins = {type(plugin) for plugin in options.get("plugins", [])}
        methods = {"is_trace": leads_with_trace} if ExternalTraces in plugins else {}
        methods |= {"replay": newest(4)} if Replay in plugins else {}
        assert_follows_objective(result, load_model(tiny()), reference=load_model(tiny()), **methods)
        assert relative_error(gradients[-1], second[name][2][-1]) == 0, name
    for name in FIXED:
        for actual, expected in zip(first[name][2], first[f"stock_{name}"][2], strict=True):
            assert relative_error(actual, expected) < 1e-4, name
