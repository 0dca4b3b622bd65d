"""SmolLM2-135M in Flax NNX, with LoRA adapters and a KV cache. It names no sharding."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jaxshard

MODEL, RULES = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).with_name("smollm2.rules")
END = 2  # the token <|im_end|>, which also pads
LAYERS, WIDTH, HIDDEN, VOCABULARY = 30, 576, 1536, 49152
HEADS, KEY_HEADS, HEAD, ROPE_BASE, RANK = 9, 3, 64, 100_000, 8


def linear(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def adapted(inputs, outputs, rngs):
    return nnx.LoRA(inputs, RANK, outputs, base_module=linear(inputs, outputs, rngs), rngs=rngs)


def norm(rngs):
    return nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)


def rotated(x, positions):
    """Applies the rotary position embedding to `x`, of shape [batch, positions, heads, size]."""
    angles = positions[..., None, None] * ROPE_BASE ** (-jnp.arange(0, HEAD, 2) / HEAD)
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm, self.mlp_norm = norm(rngs), norm(rngs)
        self.q = adapted(WIDTH, HEADS * HEAD, rngs)
        self.k = linear(WIDTH, KEY_HEADS * HEAD, rngs)
        self.v = adapted(WIDTH, KEY_HEADS * HEAD, rngs)
        self.out = linear(HEADS * HEAD, WIDTH, rngs)
        self.gate, self.up = linear(WIDTH, HIDDEN, rngs), linear(WIDTH, HIDDEN, rngs)
        self.down = linear(HIDDEN, WIDTH, rngs)

    def __call__(self, x, positions, cache=None):
        h = self.attention_norm(x)
        q, k, v = (part(h).reshape(*x.shape[:2], -1, HEAD) for part in (self.q, self.k, self.v))
        q, k = rotated(q, positions), rotated(k, positions)
        if cache is None:
            heads = jaxshard.dot_product_attention(q, k, v, is_causal=True)
        else:
            slots = jnp.arange(len(x))[:, None], positions
            k, v = cache["keys"].at[slots].set(k), cache["values"].at[slots].set(v)
            is_visible = jnp.arange(k.shape[1]) <= positions[:, None, :, None]
            heads = jaxshard.dot_product_attention(q, k, v, mask=is_visible)
            cache = {"keys": k, "values": v}
        x += self.out(heads.reshape(x.shape))
        h = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h)), cache


class SmolLM2(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        keys = jax.random.split(rngs(), LAYERS)
        self.layers = jax.vmap(lambda key: Layer(nnx.Rngs(key)))(keys)  # stacked, for the scan
        self.norm = norm(rngs)

    def __call__(self, tokens):
        """Returns the last hidden states, which `self.tokens.attend` turns into logits."""
        return self.hidden(tokens, jnp.arange(tokens.shape[1]))[0]

    def hidden(self, tokens, positions, cache=None):
        """Returns the last hidden states, and `cache` with the tokens written at `positions`."""

        def apply(x, layer_and_cache):
            layer, cache = layer_and_cache
            return layer(x, positions, cache)

        x, cache = jax.lax.scan(apply, self.tokens(tokens), (self.layers, cache))
        return self.norm(x), cache


def new_model():
    return SmolLM2(jax.random.key(0))


def prefill(model, tokens, lengths, room):
    """Returns the logits that follow each prompt, and a cache with `room` for more tokens.

    Row `i` of `tokens` is padded after `lengths[i]`. Decoding overwrites the padding in the cache.
    """
    batch, length = tokens.shape
    empty = jnp.zeros((LAYERS, batch, length + room, KEY_HEADS, HEAD))
    x, cache = model.hidden(tokens, jnp.arange(length)[None], {"keys": empty, "values": empty})
    return model.tokens.attend(x[jnp.arange(batch), lengths - 1]), cache


def decode(model, cache, tokens, positions):
    """Adds one token to each row of `cache`. Returns the logits that follow, and the new cache."""
    x, cache = model.hidden(tokens[:, None], positions[:, None], cache)
    return model.tokens.attend(x[:, 0]), cache


def download():
    """Returns the tokenizer, and the path of the weights."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    return tokenizer, hf_hub_download(MODEL, "model.safetensors")


def prompt(tokenizer, question):
    return tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids


def padded(rows, length):
    return np.array([row + [END] * (length - len(row)) for row in rows], np.int32)
