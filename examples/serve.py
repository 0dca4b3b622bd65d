"""Serves SmolLM2-135M-Instruct on 4 devices, with prefill and decoding planned together.

pip install ".[examples]"
python examples/serve.py
"""

import jax
import numpy as np
from _smollm2 import END, RULES, decode, download, new_model, padded, prefill, prompt

import jaxshard
from jaxshard import checkpoint

BUCKETS = (4, 24), (2, 32)  # Each is a batch size and a prompt length. The first is the usual one.
NEW_TOKENS = 8
REQUESTS = [
    ["What is the capital of France?", "Who wrote Hamlet?", "Say hello."],
    ["My cat is called Ada and my dog is called Ben. What is my dog called?"],
]


def in_bucket(prompts):
    """Returns `prompts` padded to the first bucket that holds them, and the length of each row."""
    for batch, length in BUCKETS:
        if len(prompts) <= batch and max(map(len, prompts)) <= length:
            rows = prompts + [[END]] * (batch - len(prompts))
            return padded(rows, length), np.array([len(row) for row in rows], np.int32)
    raise ValueError(f"These prompts fit none of the buckets {BUCKETS}.")


class Server:
    def __init__(self, weights):
        self.prefill = jaxshard.autoshard(prefill, static_argnums=3)
        self.decode = jaxshard.autoshard(decode, donate_argnums=1)

        # The job is planned from shapes alone, for the usual bucket. Other buckets follow its plan.
        model = jax.eval_shape(new_model)
        self.job = jaxshard.plan_together(self.calls(model, BUCKETS[0]), runs=[1, NEW_TOKENS - 1])
        target = checkpoint.abstract(model, self.job[0].in_shardings[0])
        self.model = checkpoint.load(weights, target, RULES)  # The adapters are zeros.

    def calls(self, model, bucket):
        """Returns each function with example arguments for `bucket`."""
        prompts = np.zeros(bucket, np.int32)
        lengths, tokens, positions = np.zeros((3, len(prompts)), np.int32)
        _, cache = self.prefill.eval_shape(model, prompts, lengths, NEW_TOKENS)
        return [
            (self.prefill, (model, prompts, lengths, NEW_TOKENS)),
            (self.decode, (model, cache, tokens, positions)),
        ]

    def generate(self, prompts):
        """Returns the likeliest tokens that follow each prompt, up to its END."""
        tokens, lengths = in_bucket(prompts)
        logits, cache = self.prefill(self.model, tokens, lengths, NEW_TOKENS)
        new = [np.argmax(jax.device_get(logits), axis=-1)]
        for step in range(NEW_TOKENS - 1):
            logits, cache = self.decode(self.model, cache, new[-1], lengths + step)
            new.append(np.argmax(jax.device_get(logits), axis=-1))
        rows = np.transpose(new)[: len(prompts)].tolist()
        return [row[: row.index(END) + 1] if END in row else row for row in rows]

    def moved_weights(self, bucket):
        """Counts the weights that are not sharded as the plans for `bucket` take them."""
        plans = [function.plan(*args) for function, args in self.calls(self.model, bucket)]
        return sum(
            not weight.sharding.is_equivalent_to(wanted, weight.ndim)
            for plan in plans
            for weight, wanted in zip(*map(jax.tree.leaves, (self.model, plan.in_shardings[0])))
        )


def matches_with_jit(model, prompts, answers):
    """Counts the tokens of `answers` that `jax.jit` also predicts, on one device with no cache."""
    rows = [ids + new for ids, new in zip(prompts, answers)]
    predict = jax.jit(lambda model, tokens: model.tokens.attend(model(tokens)).argmax(-1))
    model = jax.device_put(model, jax.devices()[0])
    predicted = np.asarray(predict(model, padded(rows, max(map(len, rows)))))
    return sum(
        np.sum(row[len(ids) - 1 :][: len(new)] == new)
        for row, ids, new in zip(predicted, prompts, answers)
    )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)  # On real chips, leave these two lines out.
    tokenizer, weights = download()
    server = Server(weights)
    print(server.job)

    all_prompts, all_answers = [], []
    for questions in REQUESTS:
        prompts = [prompt(tokenizer, question) for question in questions]
        answers, bucket = server.generate(prompts), in_bucket(prompts)[0].shape
        print(f"bucket {bucket}: {server.moved_weights(bucket)} weights moved")
        for question, answer in zip(questions, answers):
            print(f"  {question} {tokenizer.decode(answer)!a}")
        all_prompts += prompts
        all_answers += answers

    matches = matches_with_jit(server.model, all_prompts, all_answers)
    print(f"jax.jit agrees on {matches} of {sum(map(len, all_answers))} tokens")
