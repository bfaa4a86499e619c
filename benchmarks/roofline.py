"""The least time in which this machine could do a step's weight products, from its measured peak rates."""

import torch
from timing import now


def fastest(work, repeats=10):
    seconds = []
    for _ in range(repeats):
        start = now()
        work()
        seconds.append(now() - start)
    return min(seconds)


def peak_rates(dtype):
    """Operations a second in a large product, and bytes a second in reading far more than the caches hold."""
    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, block = torch.randn(side, side, dtype=dtype, device=device), torch.ones(2**28, device=device)
    return 2 * side**3 / fastest(lambda: matrix @ matrix), block.nbytes / fastest(block.sum)


def table(results):
    """For full training in one process. Attention is left out, so the true limits are somewhat higher."""
    dtype = getattr(torch, next(iter(results.values()))["dtype"])
    operations, bandwidth = peak_rates(dtype)
    yield f"Peak rates: {operations / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s.\n"
    yield "| Workload | Decoder | Arithmetic | Memory | Of the limit | Update | Arithmetic | Memory | Of the limit |"
    yield "|---" * 9 + "|"
    for title, r in results.items():
        layers, head = r["layer_weights"], r["head_weights"]
        decoding = 2 * (layers * r["generation_tokens"] + head * r["sampled"]) / operations
        reading = r["generation_passes"] * (layers + head) * dtype.itemsize / bandwidth
        updating = 6 * (layers * r["update_tokens"] + head * r["trained"]) / operations
        # A pass reads each weight twice and writes its gradient. AdamW reads four values a weight and writes three.
        moving = (3 * r["update_passes"] + 7) * (layers + head) * dtype.itemsize / bandwidth
        yield (
            f"| {title} | {r['generation']:.1f} s | {decoding:.1f} s | {reading:.1f} s "
            f"| {max(decoding, reading) / r['generation']:.0%} | {r['update']:.1f} s | {updating:.1f} s "
            f"| {moving:.1f} s | {max(updating, moving) / r['update']:.0%} |"
        )
