import pytest

from jspec.benchmark import plot, report, sweep
from tests.fixtures import drafter_folder, target_of

DRAFTER = "ngram+HuggingFaceTB/SmolLM2-135M-Instruct"


def row(drafter, depth, batch_size, speedup, verify="auto"):
    case = sweep.Case(drafter, depth, verify, batch_size, 0.0)._asdict()
    speeds = {
        "tokens_per_second": 1000 * speedup,
        "speedup": speedup,
        "speedup_quartiles": [speedup - 0.2, speedup + 0.1],
    }
    times = {"first_token_seconds": 0.25, "compile_seconds": 12, "drafting_share": 0.2, "bandwidth_share": 0.5}
    shares = [0.8**position for position in range(1, 9)] if depth else []
    drafts = {"tokens_per_round": 1 + sum(shares), "acceptance_by_position": shares, "wasted": 0.4}
    memory = {"peak_bytes": 345_600_000, "drafter_bytes": 45_600_000, "bandwidth": 2e10}
    quality = {"perplexity": 3.5, "distinct_pairs": 0.9, "entropy": 4.0, "lossy": verify == "none"}
    return case | speeds | times | drafts | memory | quality


ROWS = [row("none", 0, 1, 1), row(DRAFTER, "auto", 1, 1.5), row(DRAFTER, 4, 1, 1.8), row("student", 4, 1, 3, "none")]
ROWS += [row("none", 0, 8, 1), row(DRAFTER, "auto", 8, 0.9), row(DRAFTER, 4, 8, 0.7)]


def test_a_sweep_is_readable_at_80_columns_and_ends_with_the_best_flags(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report.print_sweep(ROWS)
    out = capsys.readouterr().out
    *tables, _, best_of_one, _, best_of_eight = out.splitlines()
    assert max(map(len, tables)) <= 80
    for title, _ in (report.SPEEDS | report.PROFILE | report.QUALITY).values():
        assert set(title.split()) <= set(out.split())
    assert "1.60-1.90x" in out.split()
    assert best_of_one == f"  --drafter {DRAFTER} --draft-tokens 4 --batch-size 1"
    assert best_of_eight == "  --drafter none --batch-size 8"


def test_the_spread_is_the_middle_half_of_the_answers_speedups():
    assert sweep.speedup_quartiles([10, 40, 30, 80, 50, 0], [10, 20, 10, 20, 10, 0]) == [2, 4]
    assert sweep.speedup_quartiles([10], [5]) is None


def test_every_axis_of_the_plot_is_labelled():
    for axes in plot.plot(ROWS).axes:
        assert all([axes.get_title(), axes.get_xlabel(), axes.get_ylabel()])


@pytest.mark.parametrize("name", ["sweep.png", "sweep.svg", "sweep.pdf"])
def test_a_plot_replaces_only_an_earlier_plot(name, tmp_path):
    plot.save(ROWS, tmp_path / name)
    plot.check_destination(tmp_path / name)
    (tmp_path / name).write_text("a photograph")
    with pytest.raises(FileExistsError, match="would overwrite"):
        plot.save(ROWS[:2], tmp_path / name)
    assert (tmp_path / name).read_text() == "a photograph"


def test_a_drafter_that_can_run_at_none_of_the_depths_is_refused():
    with pytest.raises(ValueError, match=r"drafter: .*20"):
        sweep.build_cases(target_of("dflash"), [str(drafter_folder("dflash"))], [20, 30])
