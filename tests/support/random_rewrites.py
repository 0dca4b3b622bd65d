"""Seeded random programs for each rewrite, made of the ops that a rewrite could get wrong.

Each entry of `REWRITES` draws a program, forces one rewrite on it, and compares the results with
those of `jax.jit`. It returns whether the rewrite fired, since a rewrite may leave a program alone.
The programs run in float64, so a fault cannot pass for rounding.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import checkpoint_policies as policies
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxpr_as_fun

import jaxshard
from jaxshard._jaxpr.traversal import nested
from jaxshard._program.annotations import Remat, Rewrites
from jaxshard._program.program import Program, shardings
from jaxshard._rewrites.offloaded_state import offloadable_state
from jaxshard._rewrites.remat.candidates import find_residuals
from jaxshard._rewrites.remat.rewrite import with_remat
from jaxshard._search.attempts import Choices
from jaxshard._search.programs import rewritten
from jaxshard._search.search import search
from tests.support import random_programs
from tests.support.common import EAGER, assert_close, mesh, normal, on, program_of
from tests.support.experts import EXPERTS, random_layer
from tests.support.hazards import MISLEADING_NAMES, narrowed, with_backward

WIDTH = 8
SLOW_LINKS = dataclasses.replace(EAGER, link_bandwidth=EAGER.memory_bandwidth)
MESHES = (8,), (2, 4), (2, 2, 2), (3, 2)


def pick(rng, options):
    return options[rng.integers(len(options))]


def floats(rng, *shape):
    return normal(*shape, seed=int(rng.integers(1000)), dtype=float)


def chain(rng, ops, most):
    """Composes up to `most` of the `ops`, each under a scope whose name may mislead."""
    chosen = [
        jax.named_call(pick(rng, ops), name=pick(rng, MISLEADING_NAMES))
        for _ in range(rng.integers(1, most + 1))
    ]
    return lambda x, *others: functools.reduce(lambda x, op: op(x, *others), chosen, x)


def rows_of(x):
    return x.reshape(-1, x.shape[-1])


def dropout(x, impl):
    return x * jax.random.bernoulli(jax.random.key(1, impl=impl), 0.7, x.shape).astype(x.dtype)


# Each takes an array and a square matrix, and keeps the array's shape.
WITHIN_ROWS = (
    lambda x, w: jnp.tanh(x @ w),
    lambda x, w: x * x / (1 + jnp.abs(x)),
    lambda x, w: jax.nn.softmax(x) + x,
    lambda x, w: with_backward(lambda g: jnp.clip(g, -0.05, 0.05))(x),
    lambda x, w: with_backward(lambda g: g / (1 + 30 * jnp.abs(g)))(x),
    lambda x, w: jnp.tanh(x @ with_backward(jnp.tanh)(w)),
    lambda x, w: narrowed(x, jnp.float8_e5m2),
    lambda x, w: x @ lax.reduce_precision(w, 4, 3),
    lambda x, w: x @ with_backward(lambda g: g - g @ g.T @ g / 9)(w),
    lambda x, w: jax.vmap(lambda row: jnp.sin(row) * row.sum())(rows_of(x)).reshape(x.shape),
    lambda x, w: jax.checkpoint(lambda x: jnp.sin(x @ w))(x),
)
ACROSS_ROWS = (
    lambda x, w: jnp.tanh(jnp.inner(rows_of(x), rows_of(x)) @ rows_of(x) / x.size).reshape(x.shape),
    lambda x, w: x - rows_of(x).mean(0),
    lambda x, w: jnp.roll(x, 1, 0) + x,
    lambda x, w: dropout(x, "threefry2x32"),
)


def chunks(rng):
    """A loss of large logits, which may be shifted, compared between tokens, or printed."""
    batch, length, words = pick(rng, (1, 4, 4, 8)), pick(rng, (4, 8)), 97
    labels, table = rng.integers(words, size=(batch, length)), floats(rng, words, 3)
    of_logits = chain(
        rng,
        (
            lambda x: 3 * jnp.tanh(x / 3),
            lambda x: x * x / 4,
            lambda x: x - lax.stop_gradient(x).max(-1, keepdims=True),
            lambda x: narrowed(x, jnp.float8_e5m2),
            lambda x: with_backward(lambda g: jnp.clip(g, -0.01, 0.01))(x),
            lambda x: jax.vmap(jax.nn.log_softmax)(x),
            lambda x: x - x.mean(1, keepdims=True),
            lambda x: x.at[..., 90:].set(-9.0),
            lambda x: jnp.sin(x.reshape(-1, words)).reshape(x.shape),
        ),
        2,
    )
    start, stop = pick(rng, (*[(0, length)] * 4, (0, length - 1), (1, length), (1, 3)))
    weights_of = pick(
        rng,
        (
            *[lambda f: 1.0] * 4,
            lambda f: jnp.einsum("btk,csk->btc", f, f).sum(2),
            lambda f: jnp.einsum("btk,csk->bcs", f, f).sum(0),
            lambda f: jnp.inner(f, f).sum((0, 1)),
            lambda f: jnp.einsum("btk,bsk->bts", f, f).sum(1),
            lambda f: jnp.einsum("btk,btk->bt", f, f),
            lambda f: jnp.einsum("btk,btj->kj", f, f).sum(),
        ),
    )
    of_features = chain(rng, (jnp.tanh, jax.nn.softmax), 4)
    is_printed, is_flattened, has_maximum = rng.random(3) < 0.3

    def loss(w, hidden):
        logits = of_logits(hidden @ w)[:, start:stop]
        rows, wanted = logits, labels[:, : stop - start, None]
        if is_flattened:
            rows, wanted = rows_of(rows), rows_of(wanted)
        entropies = jax.nn.logsumexp(rows, -1) - jnp.take_along_axis(rows, wanted, -1)[..., 0]
        features = lax.stop_gradient(of_features(jax.nn.softmax(logits) @ table))
        losses = entropies.reshape(batch, -1) * weights_of(features)
        if is_printed:
            jax.debug.callback(lambda _: None, losses.mean())
        return losses.mean(), (entropies, rows.argmax(-1), (rows - 99).max() if has_maximum else 0)

    step = jax.value_and_grad(loss, (0, 1), has_aux=True)
    args = floats(rng, 3, words), floats(rng, batch, length, 3)
    return forced(rng, step, args, lambda _: Rewrites(chunks=4))


def partial_sums(rng):
    """A loop that adds up gradients, each of which is first changed in some way."""
    layers = chain(rng, WITHIN_ROWS + ACROSS_ROWS, 2)
    change = chain(
        rng,
        (
            lambda g: g / 3,
            lambda g: g.T - 2 * g,
            lambda g: jnp.pad(g[1:], ((0, 1), (0, 0)), constant_values=0.5),
            lambda g: jax.vmap(lambda row: row + row.sum())(g),
            lambda g: g * g,
            lambda g: g @ g,
            lambda g: 1 / (2 + g * g),
            lambda g: narrowed(g, jnp.float8_e4m3fn),
            lambda g: narrowed(g, jnp.float32),
            lambda g: lax.reduce_precision(g, 5, 10),
        ),
        2,
    )

    def step(w, batches):
        def add(total, x):
            gradient = jax.grad(lambda w: jnp.sin(layers(x @ w, w)).mean())(w)
            return total + change(gradient), None

        return lax.scan(add, w, batches)[0]

    args = floats(rng, WIDTH, WIDTH) / 3, floats(rng, 2, 16, WIDTH)
    ways = pick(rng, (2, 4, 8))
    return forced(rng, step, args, lambda _: Rewrites(partial_sums=ways))


def unrolled_layers(rng):
    """A loop over microbatches around a scan over layers. Its stacks are read, made and accumulated
    in ways that may or may not go row by row."""
    layer = chain(rng, WITHIN_ROWS + ACROSS_ROWS, 2)
    changes = (
        lambda g: g,
        lambda g: g / 3,
        lambda g: g.mT + g,
        lambda g: g[::-1],
        lambda g: g - g.mean(0),
        lambda g: g.swapaxes(0, 1).swapaxes(0, 1),
        lambda g: narrowed(g, jnp.float32),
    )
    of_weights, of_gradient = chain(rng, changes, 1), chain(rng, changes, 2)
    is_reversed, is_checkpointed, decays, is_updated = map(bool, rng.random(4) < 0.3)

    def trip(x, own):
        x = jnp.tanh(layer(x @ own[0], own[0]) + own[1])
        return x, x.mean()

    def loss(stack, x):
        body, rows = jax.checkpoint(trip, prevent_cse=False) if is_checkpointed else trip, x[:3]
        x, means = lax.scan(body, x, (of_weights(stack), rows), reverse=is_reversed)
        return jnp.sin(x).mean(), means

    def step(stack, batches):
        def add(carry, x):
            total, own = carry
            gradient, means = jax.grad(loss, has_aux=True)(own if is_updated else stack, x)
            total = (total / 2 if decays else total) + of_gradient(gradient)
            return (total, own - gradient), means

        return lax.scan(add, (stack, stack), batches)

    args = floats(rng, 3, WIDTH, WIDTH) / 3, floats(rng, 2, 16, WIDTH)
    return forced(rng, step, args, lambda _: Rewrites(unrolls_layers=True))


def wide_products(rng):
    """A loop that adds float32 gradients to float64 totals. All values are small integers, so the
    results are exact in both dtypes."""
    views = (
        lambda g: g.T,
        lambda g: g[None].squeeze(0),
        lambda g: g.reshape(-1).reshape(g.shape),
        lambda g: jnp.broadcast_to(g[:1], g.shape),
        lambda g: g * g,
    )
    view, is_returned = chain(rng, views, 2), rng.random() < 0.3

    def step(total, batches):
        def add(total, x):
            product = x.T @ (x + 1)
            return total + view(product).astype(total.dtype), product if is_returned else None

        return lax.scan(add, total, batches)

    args = floats(rng, WIDTH, WIDTH), floats(rng, 2, 16, WIDTH).round().astype(np.float32)
    return forced(rng, step, args, lambda _: Rewrites(widens_products=True))


def offloaded_state(rng):
    """An optimizer whose state goes through random ops, for a stack of layers."""
    depth = pick(rng, (3, WIDTH))
    of_gradient = chain(
        rng,
        (
            lambda g, bias: g * jnp.tanh(bias),
            lambda g, bias: g * jnp.tanh(bias)[:, None],
            lambda g, bias: g / (1 + jnp.linalg.norm(g.ravel())),
            lambda g, bias: g - jnp.sin(g).mean(0),
            lambda g, bias: narrowed(g, jnp.float8_e5m2),
            lambda g, bias: g + g[::-1],
        ),
        2,
    )
    of_state = chain(
        rng,
        (
            lambda m, g: 0.9 * m + g * g,
            lambda m, g: m * m + g,
            lambda m, g: m.mT + m + g,
            lambda m, g: m / (1 + jnp.abs(m).sum((1, 2), keepdims=True)),
            lambda m, g: m - m.mean(0),
            lambda m, g: narrowed(m + g, jnp.float8_e5m2),
            lambda m, g: jax.vmap(jnp.multiply)(m, g),
        ),
        2,
    )

    def step(stack, state, bias, x):
        def loss(stack):
            return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0].sum()

        state = of_state(state, of_gradient(jax.grad(loss)(stack), bias))
        return stack - 0.1 * state, state

    stack, state = (floats(rng, depth, WIDTH, WIDTH) / 3 for _ in range(2))
    args = stack, state, floats(rng, WIDTH), floats(rng, 4, WIDTH)
    return forced(
        rng, step, args, lambda p: Rewrites(offloaded_state=sum(offloadable_state(p), ()))
    )


def forced(rng, step, args, choose):
    """Applies the `Rewrites` that `choose` gives for the program. One program in eight is then
    planned and sharded too, and the others run on one device."""
    program = program_of(step, *args)
    rewrites = choose(program)
    changed = rewritten(program, rewrites)
    if rewrites == Rewrites() or not isinstance(changed, Program):
        return False
    if rng.integers(8):
        assert_same_on_one_device(changed, step, args)
        return True
    sharded = jaxshard.autoshard(step, hardware=EAGER, mesh=mesh(*pick(rng, MESHES)))
    only = [lambda job, tried: [Choices(rewrites)]]
    with mock.patch("jaxshard._api.jobs.search", lambda job: search(job, only)):
        assert sharded.plan(*args)._rewrites == rewrites
        assert_same(sharded(*args), step, args)
    return True


def recomputation(rng):
    """A random choice of the residuals to recompute, and to offload, in scanned and unrolled
    layers. The bits of `rbg` depend on how they are sharded, so they must be drawn only once."""
    ops = *WITHIN_ROWS, *ACROSS_ROWS, lambda x, w: dropout(x, "rbg")
    scanned, unrolled = chain(rng, ops, 3), [chain(rng, ops, 1) for _ in range(3)]

    def loss(stack, x):
        x, _ = lax.scan(lambda x, w: (jnp.tanh(scanned(x, w)), None), x, stack)
        for layer, w in zip(unrolled, stack):
            x = jnp.sin(layer(x, w))
        return x.mean()

    step = jax.value_and_grad(loss, (0, 1))
    args = floats(rng, 3, WIDTH, WIDTH) / 3, floats(rng, 16, WIDTH)
    program = program_of(step, *args)
    residuals = find_residuals(program.jaxpr)
    draws = rng.random(len(residuals.candidates))
    choices = list(enumerate(zip(residuals.candidates, draws)))
    recomputed = [i for i, (each, draw) in choices if each.can_recompute and draw < 0.8]
    offloaded = [i for i, (each, draw) in choices if each.can_offload and draw > 0.9]
    wanted = set(residuals.wanted(recomputed)).__contains__
    retention = Remat(*(tuple(filter(wanted, own)) for own in (recomputed, offloaded)))
    with program.tracing():
        jaxpr = with_remat(residuals, retention, is_numbered=False)
    assert rbg_draws(jaxpr) == rbg_draws(with_remat(residuals, Remat(), is_numbered=False))
    assert_same_on_one_device(program.with_jaxpr("step", jaxpr, {}), step, args)
    return bool(retention.recomputed)


POLICIES = (
    None,
    policies.dots_saveable,
    policies.everything_saveable,
    policies.save_only_these_names("kept"),
    policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["kept"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
)


def checkpoints(rng):
    """Layers under `jax.checkpoint` with random policies: scanned either way, twice over one stack,
    in a nested scan, unrolled, and inside a loop over microbatches."""
    ops = (
        *WITHIN_ROWS,
        *ACROSS_ROWS,
        lambda x, w: checkpoint_name(x @ w, "kept"),
        lambda x, w: x * jnp.cos(jnp.arange(WIDTH, dtype=x.dtype)),
        lambda x, w: lax.scan(lambda c, row: (jnp.sin(c + row), c), w[0], x)[1],
        lambda x, w: lax.cond(w[0, 0] > 0, jnp.sin, jnp.tanh, x @ w),
    )

    def layer():
        options = {"policy": pick(rng, POLICIES), "prevent_cse": bool(rng.integers(2))}
        own = chain(rng, ops, 3)
        return jax.checkpoint(lambda x, w: jnp.tanh(own(x, w)), **options)

    def scanned(inner):
        reverse = bool(rng.integers(2))
        return lambda x, ws: lax.scan(lambda x, w: (inner(x, w), None), x, ws, reverse=reverse)[0]

    shared, single, inner = layer(), layer(), scanned(layer())
    shapes = (
        scanned(shared),
        scanned(shared),
        lambda x, ws: single(single(x, ws[0]), ws[1]),
        lambda x, ws: lax.scan(lambda x, w: (inner(x @ w, ws), None), x, ws)[0],
        jax.checkpoint(scanned(layer())),
    )
    model = chain(rng, shapes, 2)
    gradient = jax.value_and_grad(lambda stack, x: model(x, stack).mean(), (0, 1))
    step = pick(
        rng,
        (
            gradient,
            lambda stack, x: lax.map(lambda x: gradient(stack, x), x[None] * x[:2, :1, None]),
        ),
    )
    args = floats(rng, 3, WIDTH, WIDTH) / 3, floats(rng, 16, WIDTH)
    return forced(rng, step, args, lambda _: Rewrites(drops_checkpoints=True))


def rbg_draws(jaxpr):
    """How many functions draw bits from an `rbg` key. Calls are inlined, so each is one draw."""
    draws = (each for each in nested(*jaxpr.eqns) if each.primitive.name == "random_bits")
    return sum("rbg" in str(each.invars[0].aval.dtype) for each in draws)


def stacked_chains(rng):
    """An optimizer that runs random chains on each of several gradients. Some chains share values,
    feed each other, or differ from the rest."""
    ops = (
        lambda g, s: g @ g.T @ g / 9,
        lambda g, s: jnp.tanh(g @ s) @ s.T,
        lambda g, s: g / (1 + jnp.linalg.norm(g @ g)),
        lambda g, s: jnp.linalg.solve(g @ g.T + jnp.eye(WIDTH), g),
        lambda g, s: jnp.tanh(jnp.linalg.eigvalsh(g @ g.T) * g) / 3,
        lambda g, s: lax.fori_loop(0, 3, lambda _, g: jnp.sin(g @ g / 8), g),
        lambda g, s: lax.while_loop(
            lambda g: abs(g).max() > 0.01, lambda g: jnp.tanh(g @ s) / 9, g
        ),
        lambda g, s: lax.cond(g[0, 0] > 0, lambda: g @ g, lambda: g.T),
        lambda g, s: dropout(g @ g, "rbg") @ g,
        lambda g, s: narrowed(g @ g, jnp.float32) @ g,
        lambda g, s: jax.grad(lambda g: jnp.sin(g @ g).sum())(g @ s) @ g,
    )
    usual, odd, last = (chain(rng, ops, 2) for _ in range(3))
    count, is_chained, is_clipped = pick(rng, (2, 3, 8)), *(rng.random(2) < 0.4)

    def step(weights, shared, x):
        def loss(weights):
            return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x).sum()

        first, *rest = jax.grad(loss)(list(weights))
        updates = [odd(first, shared), *(usual(g, shared) for g in (first, *rest))]
        if is_clipped:
            updates = [u / (1 + sum(jnp.abs(each).sum() for each in updates)) for u in updates]
        return [last(u, updates[1] if is_chained else shared) for u in updates]

    args = (
        floats(rng, count, WIDTH, WIDTH) / 3,
        floats(rng, WIDTH, WIDTH) / 3,
        floats(rng, 4, WIDTH),
    )
    return forced(rng, step, args, lambda _: Rewrites(stacks_chains=True))


def experts(rng):
    """Layers of experts in the styles that people write, some of which depend on the sort."""
    layer, tokens = random_layer(rng), 24
    wrap = pick(rng, (lambda f: f, jax.jit, jax.checkpoint, _saving(policies.dots_saveable)))
    is_scanned, is_trained = rng.random(2) < 0.7

    def loss(x, *stacks):
        if is_scanned:
            x, sizes = lax.scan(wrap(layer), x, stacks)
        else:
            x, sizes = wrap(layer)(
                wrap(layer)(x, [w[0] for w in stacks])[0], [w[1] for w in stacks]
            )
        return jnp.sin(x).sum(), sizes

    x, router = floats(rng, tokens, WIDTH), floats(rng, 2, WIDTH, EXPERTS)
    if rng.random() < 0.3:  # Nearly all tokens choose the same experts, and the last gets none.
        x, router = abs(x), 0.1 * router - np.arange(EXPERTS)
    args = x, router, *(floats(rng, 2, EXPERTS, WIDTH, WIDTH) / 3 for _ in range(2))
    step = jax.value_and_grad(loss, (0, 1, 2, 3), has_aux=True) if is_trained else loss
    return forced(rng, step, args, lambda _: Rewrites(sorted_parts=pick(rng, (2, 3, 8))))


def microbatches(rng):
    """Random ops on a batch. Many mix its examples, in the step or only in what it logs."""
    seed, is_mapped, is_trained = rng.integers(2**32), *(rng.random(2) < 0.6)

    def ops(x):
        with jax.numpy_dtype_promotion("standard"):
            return random_programs.run(np.random.default_rng(seed), [x], 3)[-1]

    def loss(w, x):
        y = jax.vmap(ops)(x @ w) if is_mapped else ops(x @ w)
        return jnp.sin(y).mean(), (y, ops(x))

    step = jax.value_and_grad(loss, (0, 1), has_aux=True) if is_trained else loss
    args = floats(rng, 6, 4), floats(rng, 8, 4, 6)
    return forced(rng, step, args, lambda _: Rewrites(microbatches=pick(rng, (2, 4, 8))))


def _saving(policy):
    return functools.partial(jax.checkpoint, policy=policy)


def top_k(rng):
    """`top_k` along a split dimension, of values with many ties, infinities and signed zeros."""
    k, dtype = pick(rng, (1, 2, 5, 12)), pick(rng, (jnp.float32, jnp.bfloat16, jnp.int32))
    choices = [0, 1, 2, -1] if dtype == jnp.int32 else [0.0, -0.0, 1, 2, np.inf, -np.inf, np.nan]
    shape = *pick(rng, ((), (3,), (2, 3))), 192
    x = rng.choice(choices[: rng.integers(2, len(choices) + 1)], shape).astype(dtype)
    own = mesh(*pick(rng, MESHES))
    split = on(own, *[None] * (len(shape) - 1), own.axis_names)
    sharded = jaxshard.autoshard(lambda x: lax.top_k(x, k), hardware=SLOW_LINKS, in_shardings=split)
    for got, want in zip(sharded(x), jax.jit(lambda x: lax.top_k(x, k))(x)):
        assert np.asarray(got).tobytes() == np.asarray(want).tobytes()
    return any(op.operands[0][-1] for op in sharded.plan(x).stages[0]._annotations.local_ops)


def sharding_rule(rng):
    """A function of rows, on a mesh whose axes the rows may be too few to use."""
    layers, is_mapped = chain(rng, WITHIN_ROWS, 2), rng.random() < 0.3
    ruled = jaxshard.sharding_rule("rows _, _ _ -> rows _")(layers)

    def loss(x, w):
        return jnp.sin(jax.vmap(ruled, (0, None))(x, w) if is_mapped else ruled(x[0], w)).sum()

    step = jax.value_and_grad(loss, (0, 1))
    args = floats(rng, 2, pick(rng, (1, 2, 4, 6, 12)), WIDTH), floats(rng, WIDTH, WIDTH) / 3
    sharded = jaxshard.autoshard(step, hardware=EAGER, mesh=mesh(*pick(rng, MESHES)))
    got, ruled = sharded(*args), layers  # The reference has no rule.
    assert_same(got, jax.value_and_grad(lambda *args: loss(*args), (0, 1)), args)
    return any(axes for split in sharded.plan(*args)._splits for axes in split.axes)


def running_totals(rng):
    """Cumulative ops along a split dimension, each of which runs shard by shard."""
    totals = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp
    ops = [functools.partial(op, reverse=flag) for op in totals for flag in (False, True)]
    function = chain(rng, [*ops, jax.vmap(lax.cumsum, 1, 1), jnp.tanh], 2)
    rows = on(mesh(*pick(rng, MESHES)), "x")
    sharded = jaxshard.autoshard(function, hardware=EAGER, in_shardings=rows, out_shardings=rows)
    args = (floats(rng, 24, 5),)
    assert_same(sharded(*args), function, args)
    return bool(sharded.plan(*args).stages[0]._annotations.local_ops)


def assert_same_on_one_device(program, function, args):
    specs = [[()] * len(leaves) for leaves in (program.arguments, program.results)]
    leaves = jax.device_put(list(args), shardings(mesh(1), program.arguments, specs[0]))
    results = shardings(mesh(1), program.results, specs[1])
    assert_same(
        jax.jit(jaxpr_as_fun(program.jaxpr), out_shardings=results)(*leaves), function, args
    )


def assert_same(got, function, args):
    want = jax.jit(function)(*args)
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), atol=1e-10, rtol=1e-9)


REWRITES = {
    check.__name__: check
    for check in (
        chunks,
        partial_sums,
        unrolled_layers,
        wide_products,
        offloaded_state,
        recomputation,
        checkpoints,
        stacked_chains,
        experts,
        microbatches,
        top_k,
        sharding_rule,
        running_totals,
    )
}


def fires_and_matches_jit(rewrite, seed):
    """Odd seeds run under strict promotion, which a rewrite's own ops must survive."""
    strict = jax.numpy_dtype_promotion("strict") if seed % 2 else contextlib.nullcontext()
    with jax.enable_x64(True), strict:
        return REWRITES[rewrite](np.random.default_rng(seed))
