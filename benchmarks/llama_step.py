"""A training step of Llama with `jaxshard.dot_product_attention`, and no sharding of its own."""

import jax
import jax.numpy as jnp

import jaxshard

from .workloads import common, llama

OPTIMIZER = common.clipped_adamw()


def layer(x, w):
    w = common.cast(w, x.dtype)
    states = llama.qkv(w, common.rms_norm(x, w["attn_norm"]), jnp.arange(x.shape[1]))
    heads = jaxshard.dot_product_attention(*states, is_causal=True)
    x += jnp.einsum("bshd,hde->bse", heads, w["wo"])
    y = common.rms_norm(x, w["mlp_norm"])
    return x + (jax.nn.silu(y @ w["w_gate"]) * (y @ w["w_up"])) @ w["w_down"], None


def llama_step(config, is_scanned: bool = True, is_checkpointed: bool = False) -> tuple:
    """Returns the step, and the shapes of its arguments."""
    body = jax.checkpoint(layer, prevent_cse=not is_scanned) if is_checkpointed else layer

    def loss_fn(params, batch):
        x = params["embedding"][batch["inputs"]].astype(config.dtype)
        if is_scanned:
            x, _ = jax.lax.scan(body, x, params["layers"])
        for w in () if is_scanned else params["layers"]:
            x, _ = body(x, w)
        logits = common.rms_norm(x, params["final_norm"]) @ params["lm_head"].astype(x.dtype).T
        return common.cross_entropy(logits, batch["targets"])

    def train_step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        return *common.apply_gradients(OPTIMIZER, params, opt_state, grads), loss

    def make_args():
        params = llama.init(config, jnp.float32)
        if not is_scanned:
            stacks, rows = params["layers"], range(config.layers)
            params["layers"] = [{name: stacks[name][i] for name in stacks} for i in rows]
        batch = common.token_batch(config.batch, config.seq, config.vocab)
        return params, OPTIMIZER.init(params), batch

    return train_step, jax.eval_shape(make_args)
