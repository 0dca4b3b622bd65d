"""Teaches SmolLM2-135M-Instruct by reward to avoid the letter e, on 4 devices.

Each round samples continuations, scores them with a frozen reference, and updates LoRA adapters.
Those three functions are planned together.

pip install ".[examples]"
python examples/reinforce.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _smollm2 import RULES, decode, download, new_model, prefill
from flax import nnx

import jaxshard
from jaxshard import checkpoint

PROMPT, SAMPLES, NEW_TOKENS, ROUNDS = "The trees were", 16, 4, 7
KL_WEIGHT, ADAM = 0.02, optax.adam(3e-3)


def new_optimizer(model):
    return nnx.Optimizer(model, ADAM, wrt=nnx.LoRAParam)


def reward(text):
    """Returns the share of the words in `text` that have no e."""
    return np.mean(["e" not in word for word in text.lower().split()] or 0)


def rollout(policy, prompts, key):
    """Returns `prompts`, each followed by NEW_TOKENS sampled tokens."""
    lengths, keys = jnp.full(len(prompts), prompts.shape[1]), jax.random.split(key, NEW_TOKENS)
    logits, cache = prefill(policy, prompts, lengths, NEW_TOKENS)
    first = jax.random.categorical(keys[0], logits)

    def extend(state, key):
        cache, tokens, positions = state
        logits, cache = decode(policy, cache, tokens, positions)
        tokens = jax.random.categorical(key, logits)
        return (cache, tokens, positions + 1), tokens

    _, rest = jax.lax.scan(extend, (cache, first, lengths), keys[1:])
    return jnp.column_stack([prompts, first, rest.T])


def log_probs(model, tokens):
    """Returns the log probability that `model` gives to each sampled token."""
    logits = model.tokens.attend(model(tokens[:, :-1])[:, -NEW_TOKENS:])
    return -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, -NEW_TOKENS:])


def update(policy, optimizer, tokens, rewards, reference_log_probs):
    """Takes one step of REINFORCE. Returns the samples' estimate of the KL from the reference."""

    def loss(policy):
        own = log_probs(policy, tokens)
        kl = jax.lax.stop_gradient(own - reference_log_probs).mean(axis=1)
        returns = rewards - KL_WEIGHT * kl
        return -jnp.mean((returns - returns.mean()) * own.sum(axis=1)), kl.mean()

    grads, kl = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True)(policy)
    optimizer.update(policy, grads)
    return kl


def train(tokenizer, weights):
    sample, score = jaxshard.autoshard(rollout), jaxshard.autoshard(log_probs)
    step = jaxshard.autoshard(update, donate_argnums=(0, 1))
    prompts = np.array([tokenizer.encode(PROMPT).ids] * SAMPLES, np.int32)
    keys = jax.random.split(jax.random.key(0), ROUNDS)

    # The policy is one object in two calls, so they share it. The reference is another object.
    policy, reference = jax.eval_shape(lambda: (new_model(), new_model()))
    optimizer = jax.eval_shape(new_optimizer, policy)
    tokens = sample.eval_shape(policy, prompts, keys[0])
    rewards, scores = np.zeros(SAMPLES, np.float32), score.eval_shape(reference, tokens)
    job = jaxshard.plan_together(
        [
            (sample, (policy, prompts, keys[0])),
            (score, (reference, tokens)),
            (step, (policy, optimizer, tokens, rewards, scores)),
        ]
    )
    print(job)

    shardings = job[2].in_shardings[0], job[1].in_shardings[0]
    policy, reference = checkpoint.abstract((policy, reference), shardings)
    policy = checkpoint.load(weights, policy, RULES, init=new_model)
    reference = checkpoint.load(weights, reference, RULES)  # The adapters are zeros.
    optimizer = checkpoint.initialize(new_optimizer, job[2].in_shardings[1], policy)

    for number, key in enumerate(keys):
        tokens = sample(policy, prompts, key)
        texts = [tokenizer.decode(row[-NEW_TOKENS:]) for row in tokens.tolist()]
        rewards = np.array([reward(text) for text in texts], np.float32)
        kl = step(policy, optimizer, tokens, rewards, score(reference, tokens))
        print(f"round {number}: reward {rewards.mean():.2f}, KL {kl:.3f}, {PROMPT + texts[0]!a}")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)  # On real chips, leave these two lines out.
    train(*download())
