"""The objectives, written from their definitions, on one unpadded row at a time. Shares no code with the product."""

import statistics
from collections import defaultdict
from itertools import combinations

import torch
from harness import relative_error


def token_logps(model, row, temperature):
    logits = model(torch.tensor([row.prompt + row.completion]), use_cache=False).logits[0, len(row.prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(row.completion)), row.completion]


def with_weights(model, weights):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(weights[name])
    return model


def logps_under(model, weights, rows, temperature):
    with torch.no_grad():
        with_weights(model, weights)
        return [token_logps(model, row, temperature) for row in rows]


def group_advantages(rows, args):
    rewards = [row.reward for row in rows]
    scale = statistics.stdev(rewards) + 1e-4 if args.scale_rewards == "group" and len(rows) > 1 else 1
    return [(reward - statistics.mean(rewards)) / scale for reward in rewards]


def groups_of(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def sampled_token_losses(logp, old, advantage, args):
    log_ratio = logp - old
    ratio = (log_ratio.mean().expand_as(logp) if args.importance_sampling_level == "sequence" else log_ratio).exp()
    high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    if args.loss_type == "cispo":
        return -ratio.clamp(max=high).detach() * advantage * logp
    if args.loss_type == "sapo":
        tau = args.sapo_temperature_pos if advantage > 0 else args.sapo_temperature_neg
        return -4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantage
    if args.loss_type == "vespo":
        w = log_ratio.sum().exp().detach()
        k, lam = (
            (args.vespo_k_pos, args.vespo_lambda_pos) if advantage >= 0 else (args.vespo_k_neg, args.vespo_lambda_neg)
        )
        return -(w**k) * (lam * (1 - w)).exp() * advantage * logp
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - args.epsilon, 1 + high) * advantage)


def trace_token_losses(logp, old, advantage, estimator="mis", gamma=0.5):
    p, q = logp.exp(), old.exp()
    stand_in = (q + 1) / 2
    factors = {
        "mis": 2 * p / (stand_in + q) * (1 - p.detach()) ** gamma,
        "estimate": p / stand_in,
        "oracle": p,
        "proxy": p / q,
        "luffy": p / (p + 0.1),
    }
    return -advantage * factors[estimator]


def kl_penalty(logp, old, reference, args):
    return args.beta * ((reference - logp).exp() - (reference - logp) - 1) * (logp - old).exp()


def average(token_losses, args):
    """For a step of one micro-batch, `bnpo` and `dapo` agree."""
    if args.loss_type in ("grpo", "sapo"):
        return sum(losses.mean() for losses in token_losses) / len(token_losses)
    tokens = sum(map(len, token_losses))
    divisor = {"luspo": len(token_losses), "dr_grpo": len(token_losses) * args.max_completion_length}
    return sum(losses.sum() for losses in token_losses) / divisor.get(args.loss_type, tokens)


def gradient(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    values = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, values, strict=True))


def best_of_advantages(rows, args, retries):
    """For a whole `retries` below the group's size: by how much a row improves on the best of `retries - 1` others."""
    rewards = [row.reward for row in rows]
    retries = min(retries, len(rewards))
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    if retries == len(rewards):
        return [max(r - max(rewards[:i] + rewards[i + 1 :]), 0) for i, r in enumerate(rewards)]

    def advantage(i, j):
        rest = [reward for index, reward in enumerate(rewards) if index not in (i, j)]
        subsets = combinations(rest, retries - 1)
        return statistics.mean(max([rewards[i], *others]) - max([rewards[j], *others]) for others in subsets)

    return [statistics.mean(advantage(i, j) for j in range(len(rewards)) if j != i) for i in range(len(rewards))]


def expected_gradient(
    model,
    result,
    step,
    *,
    reference=None,
    is_trace=lambda index, row: False,
    advantages_of=group_advantages,
    keep=lambda group: True,
    replay=None,
    replay_weight=1.0,
    mixed=False,
    **trace_options,
):
    """At optimizer step `step`, of a run in which each step trains on one whole generation.

    `replay` picks the rows to replay from a problem's earlier samples, which it gets oldest first.
    """
    args = result.trainer.args
    generation = step // args.num_iterations
    old, earlier = {}, defaultdict(list)
    for index, batch in enumerate(result.batches[: generation + 1]):
        if replay or index == generation:
            weights = result.weights[index * args.num_iterations]
            old |= zip(map(id, batch), logps_under(model, weights, batch, args.temperature), strict=True)
        for place, row in enumerate(batch if index < generation else []):
            earlier[tuple(row.prompt)] += [] if is_trace(place, row) else [row]
    traces = {id(row) for place, row in enumerate(result.batches[generation]) if is_trace(place, row)}
    groups = list(filter(keep, groups_of(result.batches[generation], args.num_generations)))
    with_weights(model, result.weights[step])

    def token_losses(row, advantage, beta):
        logp, old_logp = token_logps(model, row, args.temperature), old[id(row)]
        if id(row) in traces:
            losses, old_logp = trace_token_losses(logp, old_logp, advantage, **trace_options), logp.detach()
        else:
            losses = sampled_token_losses(logp, old_logp, advantage, args)
        if beta:
            losses = losses + kl_penalty(logp, old_logp, token_logps(reference, row, args.temperature).detach(), args)
        return losses

    fresh, replayed = [], []
    for group in groups:
        chosen = replay(earlier[tuple(group[0].prompt)]) if replay else []
        parts = [group + chosen] if mixed else [group, chosen]
        advantages = [value for part in parts if part for value in advantages_of(part, args)]
        fresh += [token_losses(row, value, args.beta) for row, value in zip(group, advantages, strict=False)]
        if chosen:
            replayed.append([token_losses(r, a, 0) for r, a in zip(chosen, advantages[len(group) :], strict=True)])

    loss = average(fresh, args)
    if args.loss_type in ("grpo", "sapo", "dr_grpo", "luspo"):
        loss = loss + replay_weight * sum(average(rows, args) for rows in replayed) / len(groups)
    elif replayed:
        pooled = [losses for rows in replayed for losses in rows]
        loss = loss + replay_weight * average(pooled, args) * len(replayed) / len(groups)
    return gradient(model, loss)


def assert_follows_objective(result, model, **options):
    assert result.gradients
    for step, actual in enumerate(result.gradients):
        assert relative_error(actual, expected_gradient(model, result, step, **options)) < 1e-4, f"step {step}"


def newest(count):
    return lambda rows: rows[-count:]


def leads_with_trace(index, row, group_size=4):
    return index % group_size == 0 and bool(row.columns["trace"])
