"""Workloads sized for a GPU. Without one they run at a small share of their size."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgd
from benchmarks import training_problems as problems
from benchmarks.by_hand import python_loop, shuffled_scan
from benchmarks.harness import Peer, installed, race, timed, workload


@workload("14", "train: logistic, 10,000,000 x 256 float32, batch 4,096, Adam", by_default=False)
def wide_logistic(options):
    rows, batch = _sizes(options, 10**7, 4096, share_on_cpu=0.04)
    data, start = problems.logistic_data(rows, 256), jnp.zeros(256)

    def torch_loss(torch, params, x, y):
        return torch.nn.functional.binary_cross_entropy_with_logits(x @ params[0], y)

    outcome, seconds = _race(options, problems.logistic_loss, torch_loss, start, data, batch, 1e-2)
    block = jnp.asarray(data[0][: 2**20])
    peak = 2 * block.nbytes / best_seconds(jax.jit(jnp.negative), block)
    outcome["notes"].append(share_of_peak(data[0].nbytes / seconds, peak, "GB/s", "a plain copy"))
    return outcome


@workload("15", "train: MLP 1024-4096-4096-10, batch 1,024, Adam", by_default=False)
def wide_mlp(options):
    rows, batch = _sizes(options, 2**19, 1024, share_on_cpu=0.008)
    hidden = 4096 if rows >= 1024 else 64  # a tiny size is only a test of this code
    widths = [1024, hidden, hidden, 10]
    data, start = problems.classes_data(rows, widths[0]), problems.mlp_start(widths)

    def torch_loss(torch, params, x, y):
        for weights, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
            x = torch.addmm(bias, x, weights).relu()
        return torch.nn.functional.cross_entropy(torch.addmm(params[-1], x, params[-2]), y.long())

    outcome, seconds = _race(options, problems.mlp_loss, torch_loss, start, data, batch, 3e-5)
    products = [2 * a * b for a, b in itertools.pairwise(widths)]
    done = rows * (3 * sum(products) - products[0])  # no gradient flows to the inputs
    peak = 2 * hidden**3 / best_seconds(jax.jit(lambda x: x @ x), start[1][0])
    outcome["notes"].append(share_of_peak(done / seconds, peak, "GFLOP/s", "one matrix product"))
    return outcome


def _sizes(options, full, batch_size, share_on_cpu):
    """The rows, and the batch size, which shrinks only where they would not fill one batch."""
    share = options.size or (share_on_cpu if jax.default_backend() == "cpu" else 1)
    if full * share < batch_size:
        batch_size = max(1, round(full * share / 2))
    return max(2, round(full * share / batch_size)) * batch_size, batch_size


def _race(options, loss, torch_loss, start, data, batch_size, rate):
    on_device, rule = jax.device_put(data), optax.adam(rate)
    torch = _torch_loop(torch_loss, start, data, batch_size, rate) if installed("torch") else None
    peers = [
        Peer("optax Python loop", python_loop(loss, rule, start, on_device, batch_size), 1),
        Peer("optax scan", shuffled_scan(loss, rule, start, on_device, batch_size), 1),
        Peer("PyTorch", torch, 1),
    ]

    def ours():
        return jaxgd.train(loss, start, on_device, rule, batch_size=batch_size).params

    outcome = race(options, ours, peers, problems.equally_good(loss, start, data, share=0.1))
    outcome["notes"].append(f"{len(data[0]):,} rows in batches of {batch_size:,}")
    return outcome, outcome["rows"][0]["seconds"]


def _torch_loop(loss, start, data, batch_size, rate):
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    torch.set_float32_matmul_precision("high")  # TF32, which JAX uses on a GPU by default
    x, y = (torch.from_numpy(array).to(device) for array in data)
    first = [torch.tensor(np.asarray(leaf), device=device) for leaf in jax.tree.leaves(start)]

    def run():
        params = [leaf.clone().requires_grad_() for leaf in first]
        adam = torch.optim.Adam(params, rate, fused=True)
        for chosen in torch.randperm(len(x), device=device).split(batch_size):
            adam.zero_grad()
            loss(torch, params, x.index_select(0, chosen), y[chosen]).backward()
            adam.step()
        return jax.tree.structure(start).unflatten(p.detach().cpu().numpy() for p in params)

    return run


def best_seconds(function, x):
    return min(timed(lambda: function(x).block_until_ready()).seconds for _ in range(4))


def share_of_peak(reached, peak, unit, reference):
    return (
        f"jaxgd reached {reached / 1e9:,.1f} {unit}, "
        f"{reached / peak:.0%} of the {peak / 1e9:,.1f} that {reference} reaches on this device"
    )
