from pathlib import Path

import pytest

import bankml


def test_a_points_height_under_the_roof_is_its_share_of_the_floor():
    run = bankml.Run.load(Path(__file__).parent / "samples" / "run-v1.json")
    rows = run.ab.query("threads == threads.max() and section == 'decode' and role != 'historical'")
    *contenders, roof = run.plot("roofline").axes[0].lines
    slope = roof.get_ydata()[0] / roof.get_xdata()[0]
    shares = [line.get_ydata()[0] / (slope * line.get_xdata()[0]) for line in contenders]
    assert len(shares) > 1
    assert shares == pytest.approx(list(rows["share_of_floor"]))
