import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from formula import expected_gradient, leads_with_trace
from harness import relative_error
from tiny_models import load_model
from two_processes import FIXED, SAMPLED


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
        result = SimpleNamespace(batches=whole, weights=weights, trainer=SimpleNamespace(args=args))
        is_trace = leads_with_trace if "plugins" in options else None
        for step, actual in enumerate(gradients):
            expected = expected_gradient(
                load_model(tiny()), result, step, reference=load_model(tiny()), is_trace=is_trace
            )
            assert relative_error(actual, expected) < 1e-4, name
            assert relative_error(actual, second[name][2][step]) == 0, name
    for name in FIXED:
        for actual, expected in zip(first[name][2], first[f"stock_{name}"][2], strict=True):
            assert relative_error(actual, expected) < 1e-4, name
