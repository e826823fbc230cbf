"""Every figure in a page's text and plots, against the samples in its record."""

import base64
import io
import json
import re
from functools import cache

import numpy as np
import pytest
from bs4 import BeautifulSoup
from matplotlib.image import imread
from matplotlib.text import Text
from pytest import approx  # noqa: PT013

from bankml import Run
from bankml.bench.records import parse_record
from bankml.report import sections
from bankml.report.canvas import noted_canvas
from bankml.report.document import to_html
from support.history import SAMPLES
from support.page_figures import assert_shows, check_text, judged, numbers
from support.raw_run import RawRun, interval, ms, ratio, reads, roof, rounds_ms, sides
from support.stored_reports import stored_run, unpack


def only(name, *sections, **changes):
    data = stored_run(name)
    return data | {"races": [race for race in data["races"] if race["section"] in sections]} | changes


def todays():
    """A stored run, given a user's kernel and the fields that its release lacked."""
    data = json.loads(json.dumps(stored_run("full")).replace('"exact"', '"mine"'))
    data["machine"] |= {"cpu_family": "25", "cpu_model": "17"}
    for check in data["checks"]:
        check |= (
            {"sha256": "a" * 64} if (check["format"], check["kernel"]) == ("Q8_0", "ordered_avx512") else {}
        )
    for number, race in enumerate(data["races"]):
        race["precision"], race["conditions"]["discarded_seconds"] = 0.02, 0.25
        if "prefill" in race["section"]:
            ns = [3_000_000 + 90_000 * number + 1000 * n for n in range(len(race["entries"][0]["pass_ns"]))]
            race["peak"] = {"instruction": "vpdpbusd", "products": 6 * 10**8 * race["threads"], "pass_ns": ns}
    return data


MATMULS = "decode", "prefill", "ceiling"
RUNS = {
    "today's": todays,
    "in cache": lambda: json.loads((SAMPLES / "run-v1.json").read_bytes()),
    "by depth": lambda: only("full", "token", "depth", *MATMULS, "ladder", "ladder ceiling"),
    "with a peer": lambda: stored_run("peer"),
    "matmuls": lambda: only("full", *MATMULS),
    "invalid": lambda: only("full", *MATMULS, invalid_reasons=["other processes took the CPUs"]),
}


@cache
def rendered(name):
    data = RUNS[name]()
    run = Run(parse_record(json.dumps(data), name))
    return RawRun(data), run, to_html(sections.full(run.record))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_every_number_in_the_text_is_the_records(name):
    raw, run, page = rendered(name)
    assert check_text(page, raw) > 150
    assert check_text(run._repr_html_(), raw) > 15


@pytest.mark.slow
def test_a_stored_run_still_exports_with_its_own_figures(tmp_path):
    page = Run.load(unpack(tmp_path) / "full").export(tmp_path / "out").read_text(encoding="utf-8")
    assert check_text(page, RawRun(stored_run("full"))) > 100


@pytest.mark.parametrize(
    "place", [r'(?<="number">)(?=\d)', r"(?=\d\.\d\dx)", "(?<=reads )", "(?=sampling inc)"]
)
def test_a_changed_or_added_number_is_noticed(place):
    raw, _, page = rendered("today's")
    changed, count = re.subn(place, "7 " if "sampling" in place else "7", page, count=1)
    assert count
    with pytest.raises(AssertionError):
        check_text(changed, raw)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_every_plot_in_the_page_draws_and_says_the_records_figures(name):
    raw, run, page = rendered(name)
    plots = {key: plot for key in sections.PLOTS if (plot := sections.draw(run.record, key))}
    images = BeautifulSoup(page, "html.parser")("img")
    assert {base64.b64decode(image["src"].partition(",")[2]) for image in images} == {
        plot.svg() for plot in plots.values()
    }
    for key, plot in plots.items():
        said = list(PLOT_CHECKS[key](raw, plot))
        texts = [text for text in labels(plot) if numbers(text)]
        assert len(texts) == len(said), (key, texts)
        for text, values in zip(texts, said, strict=True):
            assert_shows(text, values)


def labels(plot):
    """All but the scales and the names of rows and lines."""
    found = list(plot.texts)
    for axes in plot.axes:
        found += [Text(text=axes.get_title("left")), *axes.texts, axes.xaxis.label, axes.yaxis.label]
    return [text.get_text() for text in found]


def widths(bars):
    return [bar.get_width() for bar in bars]


def marks(axes, gid):
    (line,) = (line for line in axes.lines if line.get_gid() == gid)
    return list(line.get_xdata())


def over_baseline(raw, race, label):
    baseline = next(iter(sides(race, "ggml")))
    return [] if label == baseline else judged(raw, ratio(rounds_ms(race, label), rounds_ms(race, baseline)))


def check_bars(raw, axes, race, value, limit):
    """`value` turns a time into a bar's length. Yields what each bar's label should say."""
    assert [text.get_text() for text in axes.texts[::2]] == list(sides(race))
    assert widths(axes.patches) == approx([value(ms(race, label)) for label in sides(race)])
    assert marks(axes, "limit") == approx([value(limit)] * len(sides(race)), nan_ok=True)
    for label in sides(race):
        found = over_baseline(raw, race, label)
        yield [value(ms(race, label)), *found[:1] * (len(found) != 2)]


def floor_ms(raw, race):
    return np.nan if race["in_cache"] else raw.floor_ms(race)


def end_to_end(raw, plot):
    decode, prefill = raw.race("end-to-end decode"), raw.race("end-to-end prefill")
    limits = floor_ms(raw, decode), raw.roof_ms(prefill) if "peak" in prefill else np.nan
    for axes, race, limit in zip(plot.axes, (decode, prefill), limits, strict=True):
        yield [race.get("depth") or race["tokens"], race["threads"]]
        yield from check_bars(raw, axes, race, lambda time, race=race: 1e3 * race["tokens"] / time, limit)
        ends = [interval(1e3 * race["tokens"] / rounds_ms(race, label))[1:] for label in sides(race)]
        drawn = [x for segment in axes.collections[0].get_segments() for x, _ in segment]
        assert drawn == approx([x for pair in ends for x in pair])


def token(raw, plot):
    races = sorted(raw.races("token", raw.threads), key=lambda race: race.get("depth", 0))
    yield [raw.threads]
    for axes, race in zip(plot.axes, races, strict=True):
        parts, whole = raw.parts(race, "fast"), ms(race, "fast")
        assert [tick.get_text() for tick in plot.axes[0].get_yticklabels()] == list(parts)
        assert widths(axes.patches) == approx([time for _, time, _ in parts.values()])
        floors = [raw.floor_ms(race, n) for n, _, _ in parts.values() if n and not race["in_cache"]]
        assert [line[0, 0] for line in axes.collections[0].get_segments() if len(line)] == approx(floors)
        yield from ([100 * time / whole] for _, time, _ in parts.values())
        yield [whole, race.get("depth", 0)]


def depth(raw, plot):
    races = sorted(raw.races("depth"), key=lambda race: race.get("depth", 0))
    times = [[ms(race, label) for race in races] for label in sides(races[0])]
    times += [[raw.floor_ms(race) for race in races]] * (not races[0]["in_cache"])
    for line, own in zip(plot.axes[0].lines, times, strict=True):
        drawn = dict(zip(line.get_xdata(), line.get_ydata(), strict=True))
        assert drawn == approx(
            {r.get("depth", 0): 1e3 * r["tokens"] / t for r, t in zip(races, own, strict=True)}
        )
    yield [raw.threads]


def matmuls(raw, plot):
    for axes, race in zip(plot.axes, raw.races("decode"), strict=True):
        yield [race["threads"]]
        yield from check_bars(raw, axes, race, float, floor_ms(raw, race))


def speedup(raw, plot):
    rows = [
        (race, label) for race in raw.races("decode") + raw.races("prefill") for label in sides(race, "ours")
    ]
    lines = plot.axes[0].lines
    for (race, label), span, point in zip(rows, lines[::3], lines[1::3], strict=True):
        found = ratio(rounds_ms(race, label), rounds_ms(race, "ggml"))
        assert [*point.get_xdata(), *span.get_xdata()] == approx(found)
        yield from ([race["threads"]], judged(raw, found))
    yield [1]


def kinds(raw, plot):
    race, axes = raw.race("decode"), plot.axes[0]
    names = [tick.get_text() for tick in axes.get_yticklabels()]
    for bars, label in zip(axes.containers, sides(race), strict=True):
        groups = raw.groups(race, label, "kind")
        assert widths(bars) == approx([groups[name][1] for name in names])
    floors = [raw.floor_ms(race, groups[name][0]) for name in names if not race["in_cache"]]
    assert [line[0, 0] for each in axes.collections for line in each.get_segments()] == approx(floors)
    yield [race["threads"]]


def layers(raw, plot):
    race = raw.race("decode")
    groups = [raw.groups(race, label, "layer") for label in sides(race)]
    times = [{int(name): row[1] for name, row in own.items() if name.isdigit()} for own in groups]
    times += [{n: raw.floor_ms(race, groups[0][str(n)][0]) for n in times[0]}] * (not race["in_cache"])
    for line, own in zip(plot.axes[0].lines, times, strict=True):
        assert dict(zip(line.get_xdata(), line.get_ydata(), strict=True)) == approx(own)
    yield [race["threads"]]


def ladder(raw, plot):
    race, axes = raw.race("ladder"), plot.axes[0]
    assert marks(axes, "in cache") == approx([raw.in_cache(race, label) for label in sides(race)])
    yield from check_bars(raw, axes, race, lambda time: race["nbytes"] / time / 1e6, floor_ms(raw, race))


def floor(raw, plot):
    races = {race["threads"]: race for race in reversed(raw.races("decode") + raw.races()) if reads(race)}
    for bars, threads in zip(plot.axes[0].containers, sorted(races), strict=True):
        assert widths(bars) == approx(list(reads(races[threads]).values()))
        yield [max(reads(races[threads]).values())]


def roofline(raw, plot):
    whole = "" if raw.races("decode") else "end-to-end "
    races, axes = [raw.race(f"{whole}decode"), raw.race(f"{whole}prefill")], plot.axes[0]
    across = [raw.products(race) / race["nbytes"] for race in races]
    for label, line in zip(sides(races[0], "ours", "ggml"), axes.lines, strict=False):
        assert list(line.get_xdata()) == approx(across)
        assert list(line.get_ydata()) == approx([raw.products(r) / ms(r, label) / 1e6 for r in races])
    for tick, value in zip(axes.get_xticklabels(), across, strict=True):
        assert_shows(tick.get_text(), [value])
    limits = {line.get_gid(): line for line in axes.lines if line.get_gid()}
    assert list(limits["floor"].get_ydata() / limits["floor"].get_xdata()) == approx(
        [raw.floor(races[0])] * 2
    )
    assert ("roof" in limits) == ("peak" in races[1])
    assert "roof" not in limits or list(limits["roof"].get_ydata()) == approx([roof(races[1])] * 2)
    yield [races[0]["threads"]]


PLOT_CHECKS = {
    check.__name__: check
    for check in (end_to_end, token, depth, matmuls, speedup, kinds, layers, ladder, floor, roofline)
}


def test_a_plot_keeps_its_heading_when_it_is_cropped_as_pyplots_notebooks_do():
    (plot, _), picture = noted_canvas("Title", "INVALID RUN", 2), io.BytesIO()
    plot.savefig(picture, bbox_inches="tight", pad_inches=0, dpi=100)
    picture.seek(0)
    assert len(imread(picture)) == approx(100 * plot.get_figheight(), abs=1)
