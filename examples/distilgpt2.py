"""Loads DistilGPT2 into a plan's shardings on 8 devices, generates, fine-tunes and exports.

pip install ".[checkpoint]" optax huggingface_hub "tokenizers>=1"
python examples/distilgpt2.py tuned.safetensors
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _numpy_gpt2 import numpy_logits
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxshard
from jaxshard import checkpoint

MODEL, RULES = "distilbert/distilgpt2", Path(__file__).with_suffix(".rules")
LAYERS, WIDTH, HEADS, HEAD, VOCABULARY, PADDED, CONTEXT = 6, 768, 12, 64, 50257, 50304, 1024
PROMPT, LENGTH = "The best way to learn a language is", 16
LESSON = "The best way to learn a language is to write a compiler for it, and then another one."

optimizer = optax.adam(5e-5)


def shapes():
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def dense(inputs, outputs):
        return {"kernel": array(LAYERS, *inputs, *outputs), "bias": array(LAYERS, *outputs)}

    def norm(*layers):
        return {"scale": array(*layers, WIDTH), "bias": array(*layers, WIDTH)}

    layers = {name: dense([WIDTH], [HEADS, HEAD]) for name in "qkv"} | {
        "out": dense([HEADS, HEAD], [WIDTH]),
        "up": dense([WIDTH], [4 * WIDTH]),
        "down": dense([4 * WIDTH], [WIDTH]),
        "attention_norm": norm(LAYERS),
        "mlp_norm": norm(LAYERS),
    }
    tables = {"tokens": array(PADDED, WIDTH), "positions": array(CONTEXT, WIDTH)}
    return {**tables, "layers": layers, "final_norm": norm()}


def normalized(x, w):
    return jax.nn.standardize(x, epsilon=1e-5) * w["scale"] + w["bias"]


def dense(x, w, axes=1):
    return jnp.tensordot(x, w["kernel"], axes) + w["bias"]


def layer(x, w):
    q, k, v = (dense(normalized(x, w["attention_norm"]), w[name]) for name in "qkv")
    x += dense(jax.nn.dot_product_attention(q, k, v, is_causal=True), w["out"], axes=2)
    return x + dense(jax.nn.gelu(dense(normalized(x, w["mlp_norm"]), w["up"])), w["down"]), None


def logits(params, tokens):
    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    x, _ = jax.lax.scan(layer, x, params["layers"])
    scores = normalized(x, params["final_norm"]) @ params["tokens"].T
    return jnp.where(jnp.arange(PADDED) < VOCABULARY, scores, -1e9)


@jaxshard.autoshard(donate_argnums=(0, 1))
def train_step(params, opt_state, tokens):
    def loss(params):
        predicted = logits(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(predicted, tokens[:, 1:]).mean()

    value, grads = jax.value_and_grad(loss)(params)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, value


def generate(model, tokenizer):
    """Greedily. The model is causal, so what pads the text to `LENGTH` changes nothing."""
    ids = tokenizer.encode(PROMPT).ids
    while len(ids) < LENGTH:
        padded = np.array([ids + [0] * (LENGTH - len(ids))], np.int32)
        ids.append(int(np.asarray(model(padded))[0, len(ids) - 1].argmax()))
    return tokenizer.decode(ids)


def main(exported):
    original = hf_hub_download(MODEL, "model.safetensors")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    batch = np.array([tokenizer.encode(LESSON).ids], np.int32)

    plan = train_step.plan(shapes(), jax.eval_shape(optimizer.init, shapes()), batch)
    print(f"{plan.strategy}, {plan.peak_bytes / 2**20:.0f} MiB on each device")
    params = checkpoint.load(original, checkpoint.abstract(shapes(), plan.in_shardings[0]), RULES)
    opt_state = checkpoint.initialize(lambda: optimizer.init(shapes()), plan.in_shardings[1])

    predict, weights = jaxshard.autoshard(logits, like=plan), load_file(original)
    print("sharded:", ascii(generate(lambda tokens: predict(params, tokens), tokenizer)))
    print("NumPy:  ", ascii(generate(lambda tokens: numpy_logits(weights, tokens), tokenizer)))

    for step in range(4):
        params, opt_state, loss = train_step(params, opt_state, batch)
        print(f"step {step}  loss {loss:.3f}")

    checkpoint.save(exported, params, RULES, like=original)
    weights = load_file(exported)
    print("tuned:   ", ascii(generate(lambda tokens: predict(params, tokens), tokenizer)))
    print("exported:", ascii(generate(lambda tokens: numpy_logits(weights, tokens), tokenizer)))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    main(sys.argv[1] if len(sys.argv) > 1 else "tuned.safetensors")
