"""The least time in which this machine could do a step's weight products, from its measured peak rates."""

import torch

from .timing import timed


def fastest(work, repeats=10):
    return min(timed(work)[1] for _ in range(repeats))


def peak_rates(dtype):
    """Operations a second in a large product, and bytes a second in reading far more than the caches hold."""
    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, block = torch.randn(side, side, dtype=dtype, device=device), torch.ones(2**28, device=device)
    return 2 * side**3 / fastest(lambda: matrix @ matrix), block.nbytes / fastest(block.sum)


def table(results):
    """For full training in one process. Attention is left out, so the true limits are somewhat higher."""
    dtype = getattr(torch, next(iter(results.values()))["dtype"])
    operations, bandwidth = peak_rates(dtype)
    yield f"Peak rates: {operations / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s."
    for title, r in results.items():
        layers, head = r["layer_weights"], r["head_weights"]
        decoding = 2 * (layers * r["generation_tokens"] + head * r["sampled"]) / operations
        reading = r["generation_passes"] * (layers + head) * dtype.itemsize / bandwidth
        updating = 6 * (layers * r["update_tokens"] + head * r["trained"]) / operations
        # A pass reads each weight twice and writes its gradient. AdamW reads four values a weight and writes three.
        moving = (3 * r["update_passes"] + 7) * (layers + head) * dtype.itemsize / bandwidth
        row = {"Workload": title}
        for phase, seconds, arithmetic, memory in (
            ("Decoder", r["generation"], decoding, reading),
            ("Update", r["update"], updating, moving),
        ):
            row |= {phase: f"{seconds:.1f} s", f"{phase}: arithmetic": f"{arithmetic:.1f} s"}
            row[f"{phase}: memory"] = f"{memory:.1f} s"
            row[f"{phase}: of the limit"] = f"{max(arithmetic, memory) / seconds:.0%}"
        yield row
