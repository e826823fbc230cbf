"""Holds each number in the text of a run's or a matmul race's page to a RawRun. An unknown one fails."""

import re
from collections import defaultdict
from html import escape

import numpy as np
from bs4 import BeautifulSoup

from support.raw_run import interval, ms, ratio, rounds_ms, sides

# Digits that are no part of a name, a hash or a version.
_NUMBER = re.compile(r"(?<![\w.,-])(-?\d++(?:,\d{3})*+(?:\.\d+)?+(?:e[+-]\d+)?+)(?=x?(?!\w|\.\d))(%\+)?")
_NOT_MEASURED = re.compile(
    r"95% interval|\(95%\)|level 2|\d+-bit|\d{4}-\d\d-\d\dT\S+|\(code \w+\)|ggml-cpu \w+"
)
_SECTIONS = {"End to end": "end-to-end {}", "Depth": "depth", "Matmuls alone": "{}", "Prefill": "prefill"}
_PLACES = {
    "end to end": "end-to-end decode",
    "in the token budget": "token",
    "in the depth sweep": "depth",
    "for its matmuls alone": "decode",
}


def numbers(text):
    return _NUMBER.findall(_NOT_MEASURED.sub("", text))


def assert_shows(text, values):
    """Each value, rounded to the digits that are shown."""
    assert len(numbers(text)) == len(values), (text, values)
    for (shown, capped), value in zip(numbers(text), values, strict=True):
        digits, _, exponent = shown.partition("e")
        step = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
        close = abs(float(shown.replace(",", "")) - value) <= 0.5001 * step
        assert value > 100 if capped else close, (text, values)


def judged(raw, found):
    """Only the interval is given if it holds 1, or if the run is invalid."""
    return found[1:] if raw.data["invalid_reasons"] or (found[1:] and found[1] <= 1 <= found[2]) else found


def _size(nbytes):
    return nbytes / next((scale for scale in (1e9, 1e6) if nbytes >= scale), 1e3)


def _span(values, text):
    return [min(values), max(values)] if " to " in text else [np.mean(values)]


def _bits(agreement):
    return [sum(each[name] for each in agreement) for name in ("exact_rows", "compared_rows")]


def _whole_numbers(text):
    return [int(shown.replace(",", "")) for shown, _ in numbers(text)]


def check_text(html, raw):
    """Returns how many numbers it checked."""
    for reason in raw.data["invalid_reasons"] + [each["reason"] for each in raw.data.get("skipped", ())]:
        html = html.replace(escape(reason), "")
    page, count = BeautifulSoup(html, "html.parser"), 0
    for method in page("summary", string="Method"):
        method.parent.decompose()
    for node in page.select("h1, h2, h3, p, dd, li, summary, figcaption, table"):
        for text, expected in _cells(node, raw) if node.name == "table" else _sentences(node, raw):
            if numbers(text):
                assert expected, f"nothing holds this to the record: {text}"
                assert_shows(text, list(np.atleast_1d(expected())))
                count += len(numbers(text))
    return count


def _section(node):
    """Of the races that a paragraph or a table is about."""
    heading = node.find_previous("h2").text
    opening = (node if node.name == "p" else node.find_previous("p")).text
    return _SECTIONS.get(heading, "ladder").format(opening[:7].strip(": ").lower())


def _headline(raw, title):
    names = ["end-to-end prefill", "prefill"] if "Prefill" in title else ["end-to-end decode", "depth"]
    depth = _whole_numbers(title)[0] if "depth" in title else None
    return raw.race(next(name for name in [*names, "decode", "ladder"] if raw.races(name)), depth=depth)


def _cells(table, raw):
    """Each cell's text, and a function for its values."""
    headers, heading = [th.text for th in table("th")], table.find_previous("h2")
    title = table.find_previous(["h3", "summary"])
    if not heading:
        race = _headline(raw, headers[0])
        yield headers[0], lambda: race["tokens"] if "Prefill" in headers[0] else race.get("depth", 0)
    for tr in table.select("tbody tr"):
        row = dict(zip(headers, (td.text for td in tr("td")), strict=True))
        name, threads = row.get("Contender") or row[headers[0]], int(row.get("Threads", 0)) or None
        if not heading:
            values = _of_contender(raw, race, name)
        elif headers[0] in ("Part", "Kind", "Layer"):
            values = _of_part(raw, title.text, headers[0].lower(), name)
        elif heading.text == "Provenance":
            values = {"Value": _of_provenance(raw, row["Value"]).get(name)}
        elif heading.text == "Kernels":
            values = _of_kernel(raw, row, threads)
        else:
            depth = _whole_numbers(row["Depth"])[0] if "Depth" in row else None
            threads = threads or (
                _whole_numbers(table.find_previous("p").text)[1] if "Depth" in row else None
            )
            values = _of_contender(raw, raw.race(_section(table), threads, depth), name)
        # These pick the race or the row, and Kernel is a name.
        for header in set(row) - {"Threads", "Depth", "Layer", "Kernel"}:
            found = values.get(header) or values.get(header.removesuffix(" (95%)"))
            yield row[header], found


def _of_contender(raw, race, label):
    entry, time, rounds = sides(race)[label], ms(race, label), rounds_ms(race, label)
    first, rate = race["entries"][0]["label"], 1e3 * race["tokens"] / time

    def against(ours, theirs):
        return judged(raw, ratio(rounds_ms(race, ours), rounds_ms(race, theirs)))

    return {f"Against {rival}": lambda rival=rival: against(label, rival) for rival in sides(race)} | {
        f"{first} against it": lambda: against(first, label),
        "Tokens/s": lambda: rate,
        "Tokens/s (95%)": lambda: [rate, *interval(1e3 * race["tokens"] / rounds)[1:]],
        "ms": lambda: time,
        "Median ms": lambda: time,
        "Of floor": lambda: 100 * raw.floor_ms(race) / time,
        "Of int8 roof": lambda: 100 * raw.roof_ms(race) / time,
        "Rounds": lambda: len(rounds),
        "GB/s": lambda: race["nbytes"] / time / 1e6,
        "In cache, GB/s": lambda: raw.in_cache(race, label),
        "ggml's bits": lambda: _bits(entry["agreement"]),
    }


def _of_part(raw, title, key, name):
    label, (threads, *depth) = title.split(": ")[-1].split(",")[0], _whole_numbers(title)
    race = raw.race("token" if key == "part" else "decode", threads, *depth)

    def rows(label):
        own = raw.parts(race, label) if key == "part" else raw.groups(race, label, key)
        return own | {
            "total": (0, ms(race, label), rounds_ms(race, label), sum(r[-1] for r in own.values() if r[3:]))
        }

    nbytes, time, rounds, *preparation = rows(label)[name]
    against = {f"Against {r}": lambda r=r: judged(raw, ratio(rounds, rows(r)[name][2])) for r in sides(race)}
    return against | {
        "ms": lambda: time,
        "Of token": lambda: 100 * time / ms(race, label),
        "Of matmuls": lambda: 100 * time / ms(race, label),
        "Above floor, ms": lambda: max(0, time - raw.floor_ms(race, nbytes)),
        "Of floor": lambda: 100 * raw.floor_ms(race, nbytes) / time,
        "GB/s": lambda: nbytes / time / 1e6,
        "Preparation, ms": lambda: preparation,
    }


def _of_kernel(raw, row, threads):
    """The folded tables of ceilings, agreement, checks and tensors that were left out."""
    if "Why" in row:
        own = [tensor["nbytes"] for tensor in raw.data["model"]["left_out"] if tensor["reason"] == row["Why"]]
        return {"Tensors": lambda: len(own), "Size": lambda: _size(sum(own))}
    if "Cases" in row:
        name = row["Kernel"], row["Format or op"]
        return {
            "Cases": lambda: [c["cases"] for c in raw.data["checks"] if (c["kernel"], c["format"]) == name]
        }
    race = raw.race(row.get("Section", "ceiling"), threads)
    agreement = sides(race)[row["Contender"]].get("agreement")
    return {
        "In cache, GB/s": lambda: raw.in_cache(race, row["Contender"]),
        "ns a block": lambda: race["nbytes"] / race["blocks"] / raw.in_cache(race, row["Contender"]),
        "Bit-exact rows": lambda: _bits(agreement)[0],
        "of": lambda: _bits(agreement)[1],
        "Worst difference / RMS": lambda: max(each["worst_difference"] for each in agreement),
    }


def _cpu(raw):
    machine = raw.data["machine"]
    return [int(machine[name]) for name in ("cpu_family", "cpu_model") if machine.get(name, "").isdigit()]


def _of_provenance(raw, text):
    machine, readings = raw.data["machine"], defaultdict(list)
    for race in raw.races():
        for name, value in race["conditions"].items():
            readings[name] += [value] * (value is not None)
    return {
        "Measured": lambda: raw.data["seconds"],
        "CPU": lambda: _whole_numbers(machine["cpu"] or "") + _cpu(raw),
        "CPU quota": lambda: machine["cpu_quota"],
        "Cores": lambda: [machine["physical_cores"], machine["logical_cpus"]],
        "Affinity": lambda: machine["affinity"],
        "Caches": lambda: [
            size / 2**20 for name in ("level_2", "last_level") if (size := machine[f"{name}_bytes"])
        ],
        "Memory": lambda: machine["memory_bytes"] / 2**30,
        "Frequency": lambda: _span(readings["frequency_mhz"], text),
        "Temperature": lambda: _span(readings["temperature_c"], text),
        "Load average": lambda: _span(readings["load"], text),
        "Other processes": lambda: sum(readings["other_cpu_seconds"]) / sum(readings["seconds"]),
        "Hypervisor steal": lambda: sum(readings["steal_seconds"]) / sum(readings["seconds"]),
    }


def _lost(raw, label, depth):
    """The row with most time above its floor: its name, that time's share, its share of the floor, and
    the remainder's share."""
    race = raw.race("token", depth=depth) if raw.races("token") else raw.race("decode")
    rows = raw.parts(race, label) if raw.races("token") else raw.groups(race, label, "kind")
    floors = {name: 0 if race["in_cache"] else raw.floor_ms(race, row[0]) for name, row in rows.items()}
    name = max(set(rows) - {"(remainder)"}, key=lambda name: rows[name][1] - floors[name])
    time, whole = rows[name][1], ms(race, label)
    shares = (time - floors[name]) / whole, floors[name] / time, rows["(remainder)"][1] / whole
    return name, *(100 * share for share in shares)


def _sentences(node, raw):
    """Each sentence or clause, and a function for its values."""
    for text in re.split(r"(?<=\.) (?=[A-Z])|; ", node.text):
        yield text, lambda text=text: _of_sentence(node, text, raw)


def _of_sentence(node, text, raw):
    def race():
        return raw.race(_section(node))

    def extent(race):
        counts = [len(race["matmuls"])] * (len(race["matmuls"]) < len(raw.matmuls)) + [len(raw.matmuls)]
        return [*counts, _size(race["nbytes"])]

    def rounds():
        return sorted({len(each["entries"][0]["pass_ns"]) for each in raw.races(_section(node))})

    def lost():
        name, label, depth = re.search(r"Work on (.+) in (\w+): .*?(?:depth ([\d,]+))?\.", node.text).groups()
        found = _lost(raw, label, depth and int(depth.replace(",", "")))
        assert found[0] == name
        return [*found[1:], *_whole_numbers(depth or "")]

    def in_cache():
        found = re.search(r"Work on .+ in (\w+):|In decode, (.+?) (?:is|cannot)", node.text)
        rate = raw.in_cache(
            own := _headline(raw, "") if found[2] else raw.race("decode"), found[1] or found[2]
        )
        return [
            rate,
            *[
                100 * rate * raw.products(own) / own["nbytes"] / roof
                for roof in sorted(raw.roofs())[-1:]
                if "roof" in text
            ],
        ]

    def places(threads=None):
        for place, depth in re.findall(rf"({'|'.join(_PLACES)})(?: at depth (\d+(?:,\d+)*))?", text):
            depths = _whole_numbers(depth)
            yield raw.race(_PLACES[place], threads, *depths), depths

    def times_apart():
        label, values = re.search(r"token of (\S+)", text)[1], _whole_numbers(text.partition(",")[0])
        for own, depths in places(values[0]):
            values += ms(own, label) / own["tokens"], *depths
        return values

    def ratios_apart():
        label, values = re.search(r", (\S+) has", text)[1], []
        for own, depths in places():
            values += *judged(raw, ratio(rounds_ms(own, label), rounds_ms(own, "llama.cpp"))), *depths
        return values

    def widest():
        races = [_headline(raw, table.th.text) for table in node.find_next(class_="columns")("table")]
        pairs = [
            (race, a, b) for race in races for a in sides(race, "ours") for b in sides(race, "ours", "ggml")
        ]
        found = [ratio(rounds_ms(race, a), rounds_ms(race, b)) for race, a, b in pairs]
        return max(50 * (high - low) / median for median, low, high in found)

    def budget_floors():
        races = raw.race("token" if raw.races("token") else "decode"), _headline(raw, "")
        return [1e3 / raw.floor_ms(each, 1e9) for each in races]

    def asked():
        return 100 * max(race.get("precision", 0) for race in raw.races())

    checks, machine = raw.data["checks"], raw.data["machine"]
    weights = _size(sum(matmul["nbytes"] for matmul in raw.matmuls))
    meanings = {
        r", family ": lambda: _whole_numbers(machine["cpu"]) + _cpu(raw),
        r"^\d+ threads?$": lambda: raw.threads,
        r"^\S+ \w+ of (synthetic )?weights$": lambda: weights,
        r"^memory reads": lambda: _span(raw.best_reads(), text),
        r"G int8 products/s": lambda: _span(raw.roofs(), text),
        r"that was asked$|was asked, but": asked,
        r"was asked, and the widest": lambda: [asked(), widest()],
        r"s of disturbed turns": lambda: sum(
            race["conditions"].get("discarded_seconds", 0)
            for race in raw.races()
            if "ceiling" not in race["section"]
        ),
        r"^Of the \d+ depths": lambda: len(raw.races("depth", raw.threads)),
        r"^Prefill is through": lambda: extent(raw.race("prefill"))[:2],
        r"^Work on": lambda: [lost()[0], *lost()[3:]],
        r"^Memory read .* for this budget": budget_floors,
        r"^No part accounts": lambda: lost()[2],
        r"^It reads .* of the floor": lambda: lost()[1],
        r"in cache its kernel does": in_cache,
        r"^On \d+ threads?, a token of": times_apart,
        r"^Against llama.cpp, ": ratios_apart,
        r"^Its .* of weights stay in": lambda: [weights, _size(machine["last_level_bytes"])],
        r"^Its .* of weights are under": lambda: [weights, 4, _size(machine["last_level_bytes"])],
        r"^Decode of .* after a prompt": lambda: [race()["tokens"], race()["depth"]],
        r"^Decode of .* at each depth": lambda: [race()["tokens"], race()["threads"]],
        r"^Prefill of": lambda: race()["tokens"],
        r"^(Decode|Prefill): ": lambda: [race()["tokens"], *extent(race()), *rounds()],
        r"^Every \w+ kernel": lambda: [*extent(race()), *rounds()],
        r"paired rounds\.$": lambda: [
            race()["tokens"],
            len(race()["matmuls"]),
            _size(race()["nbytes"]),
            *rounds(),
        ],
        r"^Kernels that passed": lambda: [sum(check["passed"] for check in checks), len(checks)],
        r"passes \d+ cases": lambda: [
            next(check["cases"] for check in checks if check.get("sha256")),
            *_bits(raw.race("ladder")["entries"][0]["agreement"]),
        ],
        # A title, by which its table's race is found.
        r"^[^.]+, \d+ threads?(, depth [\d,]+)?$": lambda: _whole_numbers(text),
    }
    if node.name == "dd" and node.find_previous("dt").text.endswith(" ran"):  # names, such as a peer's build
        return [float(shown) for shown, _ in numbers(text)]
    meaning = next((meaning for pattern, meaning in meanings.items() if re.search(pattern, text)), None)
    assert meaning, f"nothing holds this to the record: {text}"
    return meaning()
