"""A published run as a program: the same model, sharding, recomputation and offloading."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import P
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.gpu import attention as gpu_attention
from jax.sharding import AbstractMesh

from ..workloads.common import apply_gradients, cast, clipped_adamw, cross_entropy, rms_norm, rope
from ..workloads.llama_flash import attention as splash_attention

BATCH = ("dp", "fsdp")
HEADS = P(BATCH, None, "tp")
SPECS = {
    "table": P("tp", "fsdp"),
    "head": P("tp", "fsdp"),
    **dict.fromkeys(("q", "k", "v", "gate", "up"), P(None, "fsdp", "tp")),
    **dict.fromkeys(("out", "down"), P(None, "tp", "fsdp")),
}


@dataclass(frozen=True)
class Run:
    """A row of `runs.csv`."""

    name: str
    hardware: str
    slices: int
    layers: int
    embed: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    gated: int
    parallel: int
    vocab: int
    tied: int
    batch: int
    seq: int
    dp: int
    fsdp: int
    tp: int
    kept: str
    offloaded: str
    seconds: float
    source: str

    @property
    def mesh(self) -> AbstractMesh:
        axes = {"dp": self.dp, "fsdp": self.fsdp, "tp": self.tp}
        return AbstractMesh(tuple(axes.values()), tuple(axes), (jax.sharding.AxisType.Auto,) * 3)


def arguments(run: Run) -> tuple:
    """Shapes of the parameters, the optimizer's state and the tokens."""
    n, d, q, kv = run.layers, run.embed, run.heads * run.head_dim, run.kv_heads * run.head_dim
    layers = {
        "q": (d, q),
        "k": (d, kv),
        "v": (d, kv),
        "out": (q, d),
        "up": (d, run.mlp),
        "down": (run.mlp, d),
    }
    layers |= {"norm": (d,), "mlp_norm": (d,)} | ({"gate": (d, run.mlp)} if run.gated else {})
    outer = {"table": (run.vocab, d), "norm": (d,)} | ({} if run.tied else {"head": (run.vocab, d)})
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in outer.items()}
    params["layers"] = {
        name: jax.ShapeDtypeStruct((n, *s), jnp.float32) for name, s in layers.items()
    }
    tokens = jax.ShapeDtypeStruct((run.batch, run.seq), jnp.int32)
    return params, jax.eval_shape(clipped_adamw().init, params), tokens


def specs(run: Run) -> tuple:
    *state, _ = arguments(run)
    return *jax.tree.map_with_path(
        lambda path, _: SPECS.get(getattr(path[-1], "key", ""), P()), state
    ), P(BATCH)


def _attention(run: Run, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    if "tpu" in run.hardware:
        return splash_attention(q, k, v)
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    return gpu_attention.mha(q, k, v, None, causal=True)


def make_step(run: Run):
    pin = jax.lax.with_sharding_constraint
    attend = jax.shard_map(
        functools.partial(_attention, run), in_specs=HEADS, out_specs=HEADS, check_vma=False
    )
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=run.kept.split(),
        names_which_can_be_offloaded=run.offloaded.split(),
        offload_src="device",
        offload_dst="pinned_host",
    )

    def layer(x: jax.Array, w: dict) -> tuple[jax.Array, None]:
        w, x = cast(w, x.dtype), checkpoint_name(pin(x, HEADS), "input")

        def project(y: jax.Array, name: str) -> jax.Array:
            return checkpoint_name(pin(y @ w[name], HEADS), name)

        y = rms_norm(x, w["norm"])
        q, k, v = (project(y, name).reshape(*x.shape[:2], -1, run.head_dim) for name in "qkv")
        q, k = (rope(z, jnp.arange(run.seq)) for z in (q, k))
        x += project(attend(q, k, v).reshape(*x.shape[:2], -1), "out")
        y = y if run.parallel else rms_norm(x, w["mlp_norm"])
        hidden = (
            jax.nn.silu(project(y, "gate")) * project(y, "up")
            if run.gated
            else jax.nn.relu(project(y, "up"))
        )
        return x + project(hidden, "down"), None

    def loss(params: dict, tokens: jax.Array) -> jax.Array:
        x = params["table"].astype(jnp.bfloat16)[tokens]
        x, _ = jax.lax.scan(
            jax.checkpoint(layer, policy=policy, prevent_cse=False), x, params["layers"]
        )
        logits = (
            rms_norm(x, params["norm"]) @ params["table" if run.tied else "head"].astype(x.dtype).T
        )
        return cross_entropy(pin(logits, HEADS), jnp.roll(tokens, -1, axis=1))

    def step(params: dict, opt_state: tuple, tokens: jax.Array) -> tuple:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return *apply_gradients(clipped_adamw(), params, opt_state, grads), value

    return step
