"""The objectives, written from their definitions, on one unpadded row at a time. Shares no code with the product."""

import statistics

import torch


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


def expected_gradient(
    model, result, step, *, reference=None, is_trace=None, advantages_of=group_advantages, keep=None, **trace_options
):
    """At optimizer step `step`, of a run in which each step trains on one whole generation."""
    args = result.trainer.args
    generation = step // args.num_iterations
    groups = [g for g in groups_of(result.batches[generation], args.num_generations) if keep is None or keep(g)]
    rows = [row for group in groups for row in group]
    advantages = [value for group in groups for value in advantages_of(group, args)]
    olds = logps_under(model, result.weights[generation * args.num_iterations], rows, args.temperature)
    with_weights(model, result.weights[step])

    token_losses = []
    for index, (row, advantage, old) in enumerate(zip(rows, advantages, olds, strict=True)):
        logp = token_logps(model, row, args.temperature)
        if is_trace and is_trace(index, row):
            losses = trace_token_losses(logp, old, advantage, **trace_options)
            old = logp.detach()
        else:
            losses = sampled_token_losses(logp, old, advantage, args)
        if args.beta:
            losses = losses + kl_penalty(logp, old, token_logps(reference, row, args.temperature).detach(), args)
        token_losses.append(losses)
    return gradient(model, average(token_losses, args))


def leads_with_trace(index, row, group_size=4):
    return index % group_size == 0 and bool(row.columns["trace"])
