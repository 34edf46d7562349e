"""The tuner on the CPU: plans are made for an H100, the reference back end computes, and times are made up."""

import collections
import math
import random
import time
from concurrent.futures import Future

import pytest
import torch
from typer.testing import CliRunner

import anygemm
from anygemm.bench.timing import default_device
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.gemm.backends.hopper.heuristics import cost_model, cost_model_for
from anygemm.runtime.compiler import variant
from benchmarks.tune import command, measure
from benchmarks.tune.fit import fit_model, is_held_out, slowdown
from benchmarks.tune.model import candidates, choice, contenders, estimate
from benchmarks.tune.shapes import FORMATS, LAYOUTS, Shape, draw_shapes
from benchmarks.tune.timings import Conditions, Timing, append_timings, read_timings, start_file
from planning import plan

CPU, META, CARD = torch.device("cpu"), torch.device("meta"), TARGETS["sm90"]
SHIPPED = cost_model_for(CARD)
SMALL = [Shape(kind, weights, 1 if kind == "dense" else 2, 6, 128, 640) for kind in LAYOUTS for weights in FORMATS]


def run(*words):
    return CliRunner().invoke(command.app, list(map(str, words)), catch_exceptions=False)


def kernel_of(call, **changes):
    (step,) = plan(call, changes=changes).steps
    return step


def modelled_times(model, shapes):
    return {
        shape: {name: estimate(model, shape, config, CARD) + 2.6 for name, config in contenders(shape, CARD).items()}
        for shape in shapes
    }


def test_any_prefix_of_the_shapes_is_balanced():
    shapes = draw_shapes(command._MAX_SHAPES)
    assert (len(set(shapes)), shapes[:40]) == (command._MAX_SHAPES, draw_shapes(40))
    for prefix in (shapes[:40], shapes[:80]):
        rows = collections.defaultdict(list)
        for shape in prefix:
            rows[shape.layout, shape.weights].append(shape.rows)
        assert len(rows) == 7
        assert all(min(own) <= 16 and max(own) > 256 for own in rows.values())
    assert 0.2 < sum(map(is_held_out, shapes)) / len(shapes) < 0.3


def test_the_tuner_sees_the_planners_choice_and_forces_each_candidate():
    for shape in draw_shapes(40):
        call, configs = shape.bind(shape.meta_operands(), shape.output(META)), candidates(shape, CARD)
        assert kernel_of(call).summary.startswith(f"{configs[choice(SHIPPED, shape, CARD)]}, ")
        assert kernel_of(call).summary == kernel_of(call, tiling=configs[choice(SHIPPED, shape, CARD)]).summary
        for config in configs.values():
            assert kernel_of(call, tiling=config, strict=True).summary.startswith(f"{config}, ")


def test_the_kernels_compiled_first_are_those_of_the_real_operands():
    needed = set()
    for shape in SMALL:
        operands = shape.operands(CPU)
        assert [(x.shape, x.stride(), x.dtype) for x in operands] == [
            (x.shape, x.stride(), x.dtype) for x in shape.meta_operands()
        ]
        call = shape.bind(operands, shape.output(CPU))
        needed |= {variant(kernel_of(call, tiling=config), CARD) for config in contenders(shape, CARD).values()}
    assert {variant(kernel, CARD) for kernel in measure.needed_kernels(SMALL, CARD)} == needed


@pytest.fixture
def faults(monkeypatch):
    """Stands in for the GPU. A test may map a shape and a configuration to what happens after its product."""
    faults, bind = {}, Shape.bind

    def bind_to_reference(shape, operands, out):
        def call():
            config = settings.current().tiling
            with anygemm.override(backend="reference"):
                bind(shape, operands, out)()
            faults.get((shape, config), lambda out: None)(out)

        return call

    monkeypatch.setattr(Shape, "bind", bind_to_reference)
    monkeypatch.setattr(command, "default_device", lambda: CPU)
    monkeypatch.setattr(command, "describe_device", lambda device: CARD)
    monkeypatch.setattr(command, "draw_shapes", lambda count: SMALL[:4])
    monkeypatch.setattr(command, "compile_kernels", lambda *_: None)
    monkeypatch.setattr(command, "needed_kernels", lambda *_: [])
    monkeypatch.setattr(measure, "race", lambda replays: {name: 10.0 + name.block_n for name in replays})
    return faults


def every_row(shapes):
    return [(shape, name) for shape in shapes for name in contenders(shape, CARD)]


def refuse(out):
    raise RuntimeError("no such kernel")


def test_a_failure_or_a_wrong_result_costs_only_its_row(faults, tmp_path):
    (first, first_config), (second, second_config), *_ = contenders(SMALL[2], CARD).items()
    faults[SMALL[2], first_config], faults[SMALL[2], second_config] = refuse, lambda out: out.mul_(1.05)
    result = run("time", tmp_path / "out.csv")
    assert result.exit_code == 1
    assert all(words in result.stderr for words in ("no such kernel", "wrong result", "2 of them failed"))
    conditions, timings = read_timings(tmp_path / "out.csv")
    assert (conditions.card, conditions.torch) == (CARD, torch.__version__)
    assert [timing[:2] for timing in timings] == every_row(SMALL[:4])
    assert [timing[:2] for timing in timings if not timing.microseconds] == [(SMALL[2], first), (SMALL[2], second)]
    assert all(timing.microseconds in (None, 10.0 + timing.config.block_n) for timing in timings)


def test_a_run_stops_at_its_deadline_and_the_next_continues(faults, tmp_path, monkeypatch):
    path, now = tmp_path / "out.csv", [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[-1])
    faults[SMALL[1], next(iter(contenders(SMALL[1], CARD).values()))] = lambda out: now.append(now[0] + 11)
    assert run("time", path, "--seconds", 10).exit_code == 0
    assert [timing[:2] for timing in read_timings(path)[1]] == every_row(SMALL[:2])
    assert run("time", path, "--seconds", 10).exit_code == 0
    assert [timing[:2] for timing in read_timings(path)[1]] == every_row(SMALL[:4])


def test_a_new_process_takes_over_from_a_lost_context(faults, tmp_path, monkeypatch):
    lost, processes = [], []

    def fault(out):
        lost.append(True)
        raise RuntimeError("an illegal memory access")

    def in_a_new_process(function, jobs, workers):
        processes.append(lost.pop())
        done = Future()
        done.set_result(function(*jobs[0]))
        return [done]

    name, config = list(contenders(SMALL[0], CARD).items())[1]
    faults[SMALL[0], config] = fault
    monkeypatch.setattr(measure, "synchronize", lambda device: refuse(None) if lost else None)
    monkeypatch.setattr(measure, "run_in_processes", in_a_new_process)
    run("time", tmp_path / "out.csv")
    timings = read_timings(tmp_path / "out.csv")[1]
    assert sorted(timing[:2] for timing in timings) == sorted(every_row(SMALL[:4]))
    assert ([timing[:2] for timing in timings if not timing.microseconds], processes) == ([(SMALL[0], name)], [True])


@pytest.mark.gpu
def test_every_contender_is_right_and_timed_on_a_card(card, tmp_path, monkeypatch):
    monkeypatch.setattr("anygemm.bench.timing.MAX_SETS", 2)
    start_file(tmp_path / "out.csv", Conditions(card, "", ""))
    measure.time_shapes(tmp_path / "out.csv", [SMALL[1], SMALL[3]], card, default_device(), math.inf)
    timings = read_timings(tmp_path / "out.csv")[1]
    assert len(timings) == len(contenders(SMALL[1], card)) + len(contenders(SMALL[3], card))
    assert all(timing.microseconds for timing in timings)


def test_known_constants_are_recovered():
    pytest.importorskip("scipy")
    generator = random.Random(0)
    true = SHIPPED.with_constants({name: x * generator.uniform(0.8, 1.25) for name, x in SHIPPED.constants().items()})
    fitted, unchanged = fit_model(SHIPPED, modelled_times(true, draw_shapes(40)), CARD)
    untimed = [
        name
        for name in SHIPPED.constants()
        if any(tile in name for tile in ("x224", "fp8 256x", "weight-only", "mxfp8"))
    ]
    assert unchanged == [*untimed, "tile.stacked_factor", "grouped.activation_time"]
    expected = true.constants() | {name: SHIPPED.constants()[name] for name in unchanged}
    assert fitted.constants() == pytest.approx(expected, rel=0.02)


def test_the_slowdown_is_that_of_the_choice_against_the_fastest():
    shapes = draw_shapes(3)
    times = {shape: dict.fromkeys(candidates(shape, CARD), 10.0) for shape in shapes}
    times[shapes[0]][choice(SHIPPED, shapes[0], CARD)] = 12.0
    del times[shapes[2]][choice(SHIPPED, shapes[2], CARD)]
    assert slowdown(SHIPPED, times, CARD) == (pytest.approx(0.1), pytest.approx(0.2), shapes[0], 1)


def test_fit_prints_a_model_that_chooses_better_on_a_slower_card(tmp_path):
    pytest.importorskip("scipy")
    path, true = tmp_path / "card.csv", SHIPPED.with_constants({"dense.split_k_time": 3.0})
    times = modelled_times(true, draw_shapes(20))
    start_file(path, Conditions(CARD, "2", "3"))
    append_timings(path, [Timing(shape, *item) for shape, own in times.items() for item in own.items()])
    report, _, source = run("fit", path).stdout.partition("\n\n")
    printed = eval(source, vars(cost_model).copy())
    assert (printed.card, printed.dense.split_k_time) == ("H100", pytest.approx(3.0, rel=0.02))
    assert slowdown(printed, times, CARD).mean < slowdown(SHIPPED, times, CARD).mean / 4
    assert (report.count("shapes held out"), report.count("shipped: mean"), report.count("fitted:  mean")) == (2, 4, 4)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "was not written by"),
        (lambda text: text, "too few timings"),
        (lambda text: text.replace("split_k", "splits"), "its columns are not"),
        (lambda text: text + "dense,fp8,1,4,128,128,16,64,1,1\n", "it has the row dense,fp8"),
        (lambda text: text + "dense,int4,1,4,128,128,16,64,1,1,1,5.0\n", "it has the row dense,int4"),
        (lambda text: text + "dense,fp8,1,4,128,128,16,64,1,1,1,-5.0\n", "it has the row dense,fp8"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, words):
    path = tmp_path / "card.csv"
    start_file(path, Conditions(CARD, "2", "3"))
    path.write_text(damage(path.read_text()))
    result = run("fit", path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr


def test_timing_needs_a_hopper_gpu_and_a_file_of_its_own(faults, tmp_path, monkeypatch):
    path = tmp_path / "other.csv"
    start_file(path, Conditions(CARD._replace(name="H20", sms=78), "2", "3"))
    before = path.read_text()
    assert "holds timings of H20 with 78 SMs" in run("time", path).stderr
    assert path.read_text() == before
    assert "cannot write" in run("time", tmp_path / "missing" / "out.csv").stderr
    monkeypatch.setattr(command, "describe_device", lambda device: TARGETS["sm80"])
    assert "needs an SM90 GPU, and the device is A100" in run("time", tmp_path / "out.csv").stderr
