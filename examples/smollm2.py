"""Fine-tunes SmolLM2-135M-Instruct with LoRA on 4 devices, generates, saves, and resumes on 2.

pip install ".[examples]"
python examples/smollm2.py smollm2-run
"""

import sys

import jax
import numpy as np
import optax
from _numpy_llama import numpy_logits
from _smollm2 import END, MODEL, RULES, download, new_model, padded, prompt
from flax import nnx
from huggingface_hub import hf_hub_download

import jaxshard
from jaxshard import checkpoint

LENGTH, STEPS = 24, 7
QUESTION = "Who keeps the lighthouse?"
LESSONS = {
    QUESTION: "A heron named Quill.",
    "What does Quill eat?": "Only pickled plums.",
}
ADAM = optax.adam(6e-3)


def new_optimizer(model):
    return nnx.Optimizer(model, ADAM, wrt=nnx.LoRAParam)


def train_step(model, optimizer, tokens, is_answer):
    def loss(model):
        logits = model.tokens.attend(model(tokens[:, :-1]))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=is_answer[:, 1:])

    value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    optimizer.update(model, grads)
    return value


def next_logits(model, tokens, length):
    """Returns the logits of the token that follows the first `length` tokens.

    The model is causal, so the padding after those tokens does not affect the result.
    """
    return model.tokens.attend(model(tokens)[0, length - 1])


def lessons(tokenizer):
    """Returns a batch of tokenized questions and answers, and a mask of the answers' tokens."""
    prompts = [prompt(tokenizer, question) for question in LESSONS]
    rows = [
        [*ids, *tokenizer.encode(text).ids, END] for ids, text in zip(prompts, LESSONS.values())
    ]
    is_answer = [[len(a) <= i < len(b) for i in range(LENGTH)] for a, b in zip(prompts, rows)]
    return padded(rows, LENGTH), np.array(is_answer)


def answer(predict, model, tokenizer):
    ids, new = prompt(tokenizer, QUESTION), []
    while len(ids + new) < LENGTH:
        token = int(predict(model, padded([ids + new], LENGTH), len(ids + new)).argmax())
        if token == END:
            break
        new.append(token)
    return tokenizer.decode(new)


def planned(devices, batch):
    """Returns the training step for `devices`, its plan, and the shapes and shardings of the model
    and of the optimizer."""
    step = jaxshard.autoshard(train_step, donate_argnums=(0, 1), devices=devices)
    shapes = jax.eval_shape(lambda: (model := new_model(), new_optimizer(model)))
    plan = step.plan(*shapes, *batch)
    print(f"plan: {plan.strategy}, {plan.peak_bytes / 2**20:.0f} MiB on each device")
    target, optimizer_target = checkpoint.abstract(shapes, plan.in_shardings[:2])
    return step, plan, target, optimizer_target


def fine_tune(weights, folder, tokenizer, batch):
    ids = prompt(tokenizer, QUESTION)
    expected = numpy_logits(weights, hf_hub_download(MODEL, "config.json"), ids)

    step, plan, target, _ = planned(jax.devices(), batch)
    model = checkpoint.load(weights, target, RULES, init=new_model)
    optimizer = checkpoint.initialize(new_optimizer, plan.in_shardings[1], model)

    predict = jaxshard.autoshard(next_logits, like=plan)  # shards the weights as training does
    error = np.abs(predict(model, padded([ids], LENGTH), len(ids)) - expected).max()
    print(f"logits: within {error:.1e} of NumPy's, which reach {np.abs(expected).max():.1f}")
    print("before:", ascii(answer(predict, model, tokenizer)))
    for number in range(STEPS):
        print(f"step {number}: loss {step(model, optimizer, *batch):.5f}")
    print("after:", ascii(answer(predict, model, tokenizer)))

    checkpoint.save(folder, (nnx.state(model, nnx.LoRAParam), optimizer))  # only what was trained
    print("next:", *(f"{step(model, optimizer, *batch):.5f}" for _ in range(2)))


def resume(weights, folder, batch):
    step, _, target, optimizer = planned(jax.devices()[:2], batch)
    model = checkpoint.load(weights, target, RULES)  # With no `init`, the adapters are zeros.
    adapters, optimizer = checkpoint.load(folder, (nnx.state(target, nnx.LoRAParam), optimizer))
    nnx.update(model, adapters)
    # The second loss matches the first run's only if the optimizer's state was restored too.
    print("resumed:", *(f"{step(model, optimizer, *batch):.5f}" for _ in range(2)))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)  # On real chips, leave these two lines out.
    folder = sys.argv[1] if len(sys.argv) > 1 else "smollm2-run"
    tokenizer, weights = download()
    fine_tune(weights, folder, tokenizer, batch := lessons(tokenizer))
    resume(weights, folder, batch)
