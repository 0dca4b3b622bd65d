"""GPT-2's forward pass in NumPy, over the tensors as Hugging Face names and shapes them."""

import itertools

import numpy as np

HEADS = 12


def numpy_logits(weights, tokens):
    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, length = tokens.shape
    x = weights["transformer.wte.weight"][tokens] + weights["transformer.wpe.weight"][:length]
    for layer in (f"transformer.h.{number}" for number in itertools.count()):
        if f"{layer}.ln_1.bias" not in weights:
            break
        fused = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = fused.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        scores = np.where(np.tri(length), q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        heads = shares / shares.sum(-1, keepdims=True) @ v
        x = x + dense(heads.swapaxes(1, 2).reshape(x.shape), f"{layer}.attn.c_proj")
        h = dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        h = h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2
        x = x + dense(h, f"{layer}.mlp.c_proj")
    return norm(x, "transformer.ln_f") @ weights["transformer.wte.weight"].T
