"""The example that scores from a follower while it trains."""

import sys

from support import ROOT, run


def test_the_scorer_learns_through_its_follower_and_reports_the_lag() -> None:
    output = run(sys.executable, ROOT / "examples/stream/stream.py", "--samples", 30_000).stdout
    heading, *lines = map(str.split, output.splitlines())
    reports = [dict(zip(heading, map(float, line), strict=True)) for line in lines]
    first, last = reports[0], reports[-1]
    assert (first["samples"], first["rows"], first["AUC"]) == (0, 0, 0.5)
    assert last["samples"] == 30_000
    assert 0.7 < last["AUC"] < last["best"]
    assert any(report["lag_ms"] > 0 for report in reports)
