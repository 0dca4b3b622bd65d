"""The debug variables, and the graph that they show."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxshard
from jaxshard._api import debug
from jaxshard._units import format_bytes, format_seconds
from tests.support.common import EAGER, FRUGAL, mlp_args, mlp_step, shaped


def listing(function, *args, monkeypatch, capsys):
    monkeypatch.setenv("JAXSHARD_DEBUG", "1")
    plan = jaxshard.autoshard(function, hardware=FRUGAL).plan(*args)
    return plan, capsys.readouterr().err


def test_debug_prints_strategies_alternatives_and_edge_costs(monkeypatch, capsys):
    _, text = listing(mlp_step, *mlp_args(batch=256), monkeypatch=monkeypatch, capsys=capsys)
    dot = re.search(
        r"op \d+  %\d+: float32\[256,32\] batch=0 = dot_general\(x, params.0\)"
        r"  common.py:\d+\n((    .*\n)+)",
        text,
    )[1]
    assert "strategy     [x, -], [-, -] -> [x, -]" in dot
    assert re.search(r"alternative  \[-, x\], \[x, -\] -> \[-, -\] partial over x  \+\d", dot)
    assert re.search(r"edge .* partial over x -> .*: (all-reduce|reduce-scatter)  \d", text)


def test_the_batch_dimension_is_followed_through_the_program(monkeypatch, capsys):
    def function(w, x):
        hidden = jnp.tanh(x @ w).T
        return lax.scan(lambda h, _: (jnp.sin(h), h), hidden, length=3)[1], hidden.sum(1)

    _, text = listing(
        function, shaped(16, 24), shaped(40, 16), monkeypatch=monkeypatch, capsys=capsys
    )
    typed = re.findall(r"float32\[([\d,]+)\]( batch=\d)? = (?!broadcast)", text)
    assert {"40,16", "24,40", "3,24,40", "24", "16,24"} <= {shape for shape, _ in typed}
    for shape, batch in typed:
        dims = shape.split(",")
        assert batch == (f" batch={dims.index('40')}" if "40" in dims else "")


def test_nothing_is_printed_by_default(capsys):
    jaxshard.autoshard(mlp_step).plan(*mlp_args())
    assert capsys.readouterr() == ("", "")


def test_a_bad_debug_value_lists_the_legal_ones(monkeypatch):
    monkeypatch.setenv("JAXSHARD_DEBUG", "verbose")
    with pytest.raises(ValueError, match="1, true, 0 and false"):
        jaxshard.autoshard(mlp_step).plan(*mlp_args())


def test_the_dump_has_a_folder_for_each_signature(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("JAXSHARD_DUMP_DIR", str(tmp_path / "new"))
    step = jaxshard.autoshard(mlp_step, hardware=FRUGAL)
    plans = [step.plan(*mlp_args(batch)) for batch in (64, 256)]
    for number, plan in enumerate(plans):
        files = {file.name: file for file in (tmp_path / "new" / f"mlp_step.{number}").iterdir()}
        assert set(files) == {
            "before.mlir",
            "after.mlir",
            "strategies.txt",
            "attempts.txt",
            "plan.txt",
            "plan.json",
        }
        assert "sdy.sharding_constraint" in files["after.mlir"].read_text()
        assert "sdy.sharding_constraint" not in files["before.mlir"].read_text()
        assert "batch=0" in files["strategies.txt"].read_text()
        assert jaxshard.Plan.load(files["plan.json"]) == plan
    assert capsys.readouterr().err == ""


def test_collectives_are_counted_by_nested_trip_counts():
    def function(w, x):
        def inner(_, w):
            return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

        return lax.scan(lambda w, _: (lax.fori_loop(2, 7, inner, w), None), w, length=3)[0]

    plan = jaxshard.autoshard(function, hardware=FRUGAL).plan(shaped(7, 7), shaped(64, 7))
    assert [(c.kind, c.bytes, c.count) for c in plan.collectives] == [("all-reduce", 196, 15)]


def test_an_unknown_trip_count_is_noted():
    plan = jaxshard.autoshard(lambda x: lax.while_loop(lambda x: x.sum() > 1, jnp.sin, x)).plan(
        shaped(8)
    )
    assert re.fullmatch(
        r"the loop at test_debugging.py:\d+ is assumed to run 10 times.*", *plan.stages[0].notes
    )


def test_repeated_layers_are_tied(monkeypatch):
    from jaxshard._sharding import mesh_search as search

    sizes, real = [], search.solve
    monkeypatch.setattr(
        search,
        "solve",
        lambda problem, *a, **k: sizes.append(len(problem.costs.nodes)) or real(problem, *a, **k),
    )
    for layers in (150, 300):
        jaxshard.autoshard(mlp_step, hardware="tpu-v5e:1x2").plan(
            [shaped(256, 256)] * layers, shaped(512, 256)
        )
    assert sizes[0] == sizes[1]


def test_progress_shows_on_a_terminal_and_clears_itself(monkeypatch, capsys):
    monkeypatch.setattr(debug, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    jaxshard.autoshard(mlp_step).plan(*mlp_args())
    shown = capsys.readouterr().err
    assert "jaxshard: mlp_step: " in shown
    assert shown.endswith(" \r")


def test_debug_lists_every_attempt_and_why_it_lost(monkeypatch, capsys):
    args = mlp_args(batch=1024, layers=6)
    free = jaxshard.autoshard(mlp_step, hardware=EAGER)
    tight = free.with_options(memory_budget=int(0.75 * free.plan(*args).peak_bytes))
    monkeypatch.setenv("JAXSHARD_DEBUG", "1")
    plan = tight.plan(*args)
    rows = capsys.readouterr().err.partition("Attempts within")[2].partition("\n\n")[0].splitlines()
    assert re.search(r"as written .* over the budget", rows[2])
    (chosen,) = (row for row in rows if row.endswith("chosen"))
    assert "recomputed" in chosen and format_bytes(plan.peak_bytes) in chosen
    assert format_seconds(plan.step_seconds) in chosen
