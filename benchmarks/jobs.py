"""Plans whole jobs for Llama-3-8B on H100s. All step times are modelled.

python -m benchmarks.jobs serving      prefill and decoding: together, against like= in each order
python -m benchmarks.jobs following    the time to plan a new bucket, and whether a weight moves
python -m benchmarks.jobs learning     rollouts, a frozen reference and an update
python -m benchmarks.jobs decoding     against a roofline and the referee; needs the CUDA plugin
"""

from .referee import tpu  # noqa: F401  First: it sets the environment that jax reads on import.

# isort: split

import math
import sys
import time

import jax
import jax.numpy as jnp

import jaxshard

from .referee import gpu
from .referee.score import COMPILER_OPTIONS, score
from .workloads import common, llama

CONFIG = llama.Config(32, 4096, 32, 8, 128, 14336, 128256, 32, seq=4096, dtype=jnp.bfloat16)
OPTIMIZER = common.clipped_adamw()


def shaped(*shape: int, dtype: object = jnp.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def weights(dtype: object = jnp.bfloat16) -> dict:
    return jax.eval_shape(lambda: llama.init(CONFIG, dtype))


def block(w: dict, x: jax.Array, positions: jax.Array, attend) -> tuple:
    w = common.cast(w, x.dtype)
    heads, kept = attend(*llama.qkv(w, common.rms_norm(x, w["attn_norm"]), positions))
    x += jnp.einsum("bshd,hde->bse", heads, w["wo"])
    return x + llama.swiglu(w, common.rms_norm(x, w["mlp_norm"])), kept


def logits_of(params: dict, x: jax.Array) -> jax.Array:
    return common.rms_norm(x, params["final_norm"]) @ params["lm_head"].astype(x.dtype).T


def hidden(params: dict, tokens: jax.Array) -> tuple:
    def attend(q, k, v):
        return jaxshard.dot_product_attention(q, k, v, is_causal=True), {"keys": k, "values": v}

    x, positions = params["embedding"][tokens].astype(CONFIG.dtype), jnp.arange(tokens.shape[1])
    return jax.lax.scan(lambda x, w: block(w, x, positions, attend), x, params["layers"])


def prefill(params: dict, tokens: jax.Array) -> tuple:
    x, cache = hidden(params, tokens)
    room = [(0, 0), (0, 0), (0, CONFIG.seq - tokens.shape[1]), (0, 0), (0, 0)]
    return jax.tree.map(lambda rows: jnp.pad(rows, room), cache), logits_of(params, x[:, -1])


def decode(params: dict, cache: dict, tokens: jax.Array, position: jax.Array) -> tuple:
    visible = jnp.arange(cache["keys"].shape[2])[None] <= position

    def layer(carry: tuple, own: tuple) -> tuple:
        (x, cache), (index, w) = carry, own

        def attend(q, k, v):
            new = {
                name: jax.lax.dynamic_update_slice(cache[name], x[None], (index, 0, position, 0, 0))
                for name, x in (("keys", k), ("values", v))
            }
            keys, values = new["keys"][index], new["values"][index]
            return common.grouped_attention(q, keys, values, visible), new

        return block(w, x, position[None], attend), None

    x = params["embedding"][tokens[:, None]].astype(CONFIG.dtype)
    (x, cache), _ = jax.lax.scan(layer, (x, cache), (jnp.arange(CONFIG.layers), params["layers"]))
    return cache, logits_of(params, x[:, 0]).argmax(-1)


def log_probs(params: dict, tokens: jax.Array) -> jax.Array:
    logits = logits_of(params, hidden(params, tokens)[0]).astype(jnp.float32)
    chosen = jax.nn.one_hot(jnp.roll(tokens, -1, 1), CONFIG.vocab)
    return (jax.nn.log_softmax(logits) * chosen).sum(-1)


def update(params: dict, state: tuple, tokens: jax.Array, advantages: jax.Array) -> tuple:
    grads = jax.grad(lambda params: -(log_probs(params, tokens) * advantages).mean())(params)
    return common.apply_gradients(OPTIMIZER, params, state, grads)


def serving_args(params: dict, batch: int, length: int) -> list[tuple]:
    cache, _ = jax.eval_shape(prefill, params, prompts := shaped(batch, length))
    return [(params, prompts), (params, cache, shaped(batch), shaped())]


def serving_functions(hardware: str, **options: object) -> list[jaxshard.ShardedFunction]:
    jax.clear_caches()
    return [
        jaxshard.autoshard(prefill, hardware=hardware, **options),
        jaxshard.autoshard(decode, hardware=hardware, donate_argnums=1, **options),
    ]


def serving() -> None:
    args = serving_args(weights(), 32, 2048)
    serving_functions("h100:1x2")[1].plan(*args[1])  # Imports are not timed.
    for hardware, runs in ("h100:1x8", [1, 256]), ("h100:2x8", [1, 256]), ("h100:2x8", [1, 16]):
        start = time.perf_counter()
        alone = [f.plan(*own) for f, own in zip(serving_functions(hardware), args)]
        middle = time.perf_counter()
        job = jaxshard.plan_together(zip(serving_functions(hardware), args), runs)
        planning, totals = (time.perf_counter() - middle) / (middle - start), []
        for leader in alone:
            followers = zip(serving_functions(hardware, like=leader), args, runs)
            totals.append(sum(n * f.plan(*own).step_seconds for f, own, n in followers))
        print(
            f"{hardware}, runs {runs}: {job.seconds:.3f} s; over like= prefill "
            f"{job.seconds / totals[0]:.3f}, over like= decode {job.seconds / totals[1]:.3f}; "
            f"planning over both alone {planning:.2f}",
            flush=True,
        )


def following() -> None:
    params, functions = weights(), serving_functions("h100:1x8")
    job = jaxshard.plan_together(zip(functions, serving_args(params, 32, 2048)), [1, 256])
    for batch, length in (8, 512), (64, 1024), (3, 256):
        for function, args, first in zip(functions, serving_args(params, batch, length), job):
            start = time.perf_counter()
            plan = function.plan(*args)
            seconds, stays = (
                time.perf_counter() - start,
                plan.in_shardings[0] == first.in_shardings[0],
            )
            print(f"{plan.function} of {batch} x {length}: {seconds:.2f} s; weights stay: {stays}")


def learning() -> None:
    params, reference, tokens = weights(jnp.float32), weights(), shaped(64, 2048)
    cache = jax.eval_shape(prefill, params, shaped(64, 1024))[0]
    state, options = jax.eval_shape(OPTIMIZER.init, params), {"hardware": "h100:2x8"}
    calls = [
        (
            jaxshard.autoshard(decode, donate_argnums=1, **options),
            (params, cache, shaped(64), shaped()),
        ),
        (jaxshard.autoshard(log_probs, **options), (reference, tokens)),
        (
            jaxshard.autoshard(update, donate_argnums=(0, 1), **options),
            (params, state, tokens, shaped(64, 2048, dtype=jnp.float32)),
        ),
    ]
    start = time.perf_counter()
    print(jaxshard.plan_together(calls, [1024, 1, 1]))
    print(f"planned in {time.perf_counter() - start:.0f} s")


def decoding() -> None:
    """The roofline is the time to read the weights and the cache once, at the peak bandwidth."""
    for dtype in jnp.bfloat16, jnp.int8:
        params = weights()
        params["layers"] = jax.tree.map(lambda w, t=dtype: w.update(dtype=t), params["layers"])
        _, args = serving_args(params, 16, 2048)
        step = jaxshard.autoshard(decode, devices=gpu.devices(8), donate_argnums=1)
        plan, read = step.plan(*args), (params["layers"], params["lm_head"], args[1])
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(read))
        roofline = size / 8 / plan.hardware.memory_bandwidth
        replayed = score(step.lower(*args).compile(COMPILER_OPTIONS["gpu"]), "gpu")
        print(
            f"{dtype.__name__}: compute over the roofline {plan.compute_seconds / roofline:.2f}, "
            f"and by the referee {replayed.compute_ms / 1e3 / roofline:.2f}; "
            f"the step over the referee's {plan.step_seconds * 1e3 / replayed.step_ms:.2f}"
        )


if __name__ == "__main__":
    {f.__name__: f for f in (serving, following, learning, decoding)}[sys.argv[1]]()
