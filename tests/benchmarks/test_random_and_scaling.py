"""The families `random` and `scaling`."""

import torch

from anygemm.bench.dense import Dense
from anygemm.bench.libraries import Library
from anygemm.bench.report import Family, Result, Row
from anygemm.bench.runner import Run
from anygemm.cli.tables import print_family
from benchmarks import random_shapes, scaling
from benchmarks.families import all_families


def test_a_seed_gives_its_own_forty_shapes():
    first, again, other = (all_families(*seed)["random"] for seed in ((), (0,), (1,)))
    assert first == again != other
    assert len({case.label for case in first}) == len({case.label for case in other}) == 40


def test_the_shapes_span_decoding_and_prefill_in_each_layout():
    cases = [case for seed in range(20) for case in random_shapes.draw_cases(seed)]
    rows = [case.m for case in cases if isinstance(case, Dense)]
    assert min(rows) == 1
    assert 8192 < max(rows) <= 16384
    assert {case.label.split()[0] for case in cases if not isinstance(case, Dense)} == {"masked", "contiguous"}
    assert all(case.k % 128 == 0 for case in cases)


def test_each_larger_case_does_about_ten_times_the_work():
    cases = {case.label: case for case in scaling.CASES}
    growths = [case.work.operations / cases[case.grown_from].work.operations for case in cases.values() if case.usual]
    assert len(growths) == len(scaling.CASES) / 2
    assert all(9 < growth < 11 for growth in growths)


def test_growth_is_shown_beside_the_usual_case(capsys):
    cases = scaling.tenfold("dense", Dense(2, 128, 128), "m")
    run = Run({"scaling": cases}, [Library("anygemm")], [], torch.device("cpu"))
    usual, grown = map(run.measure, cases)
    assert (grown.case, grown.grown_from) == ("dense 20x128x128", usual.case)
    assert grown.results["anygemm"].time
    rows = [
        Row("small", {"anygemm": Result(4.0, peak_bytes=0)}),
        Row("large", {"anygemm": Result(38.0, peak_bytes=2_500_000)}, grown_from="small"),
    ]
    print_family(run.report, Family("scaling", rows))
    assert "large: 9.5 times the usual time; allocates 0.0 MB, then 2.5 MB" in capsys.readouterr().out
