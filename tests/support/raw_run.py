"""A run's quantities, worked out again from its JSON with none of bankml's code. Times are in ms."""

from math import comb

import numpy as np


def interval(samples):
    """The median, then the sign test's 95% interval if there is one."""
    ordered, n = np.sort(samples), len(samples)
    if n < 5:
        return [np.median(ordered)]
    widening = (ordered[-1] / ordered[0]) ** 0.137 if n == 5 else 1
    outside = max((k for k in range(n) if sum(comb(n, i) for i in range(k + 1)) <= 0.025 * 2**n), default=0)
    return [np.median(ordered), ordered[outside] / widening, ordered[-1 - outside] * widening]


def ratio(ours, theirs):
    rounds = min(len(ours), len(theirs))
    return interval(np.divide(theirs[:rounds], ours[:rounds]))


def sides(race, *roles):
    roles = roles or ("ours", "ggml", "peer", "historical")
    return {entry["label"]: entry for entry in race["entries"] if entry["role"] in roles}


def rounds_ms(race, label):
    entry = sides(race)[label]
    return np.array(entry["pass_ns"]) / 1e6 / entry.get("repeats", 1)


def ms(race, label):
    return np.median(rounds_ms(race, label))


def reads(race):
    """GB/s, by pattern."""
    return {name: e["bytes_read"] / np.median(e["pass_ns"]) for name, e in sides(race, "floor").items()}


def roof(race):
    """G products/s."""
    return race["peak"]["products"] / np.median(race["peak"]["pass_ns"])


class RawRun:
    def __init__(self, data):
        self.data, self.matmuls = data, data["model"]["matmuls"]
        self.threads = max(race["threads"] for race in data["races"])

    def races(self, section=None, threads=None, depth=None):
        return [
            race
            for race in self.data["races"]
            if section in (None, race["section"])
            and threads in (None, race["threads"])
            and depth in (None, race.get("depth", 0))
        ]

    def race(self, section, threads=None, depth=None):
        """On the most threads, unless they are given."""
        return max(self.races(section, threads, depth), key=lambda race: race["threads"])

    def floor(self, race):
        """GB/s."""
        return max(max(reads(each).values()) for each in self.races(race["section"], race["threads"]))

    def floor_ms(self, race, nbytes=None):
        return (race["nbytes"] if nbytes is None else nbytes) / self.floor(race) / 1e6

    def best_reads(self):
        return [max(reads(race).values()) for race in self.races(threads=self.threads) if reads(race)]

    def roofs(self):
        return [roof(race) for race in self.races(threads=self.threads) if "peak" in race]

    def products(self, race):
        last_only = race["section"] == "end-to-end prefill"
        return sum(
            m["rows"] * m["cols"] * (1 if last_only and m["kind"] == "output" else race["tokens"])
            for m in (self.matmuls[index] for index in race["matmuls"])
        )

    def roof_ms(self, race):
        return self.products(race) / roof(race) / 1e6

    def in_cache(self, race, label):
        """GB/s. The models here have one format."""
        cached = self.race("ladder ceiling" if "ladder" in race["section"] else "ceiling", race["threads"])
        return cached["nbytes"] / rounds_ms(cached, label).min() / 1e6

    def parts(self, race, label):
        """A token's budget: each part's bytes, time, and rounds."""
        own = sides(race)[label]["parts"]
        rows = {p["name"]: (p["nbytes"], np.median(p["ns"]) / 1e6, p["ns"]) for p in own}
        return rows | {"(remainder)": (0, ms(race, label) - sum(row[1] for row in rows.values()), None)}

    def groups(self, race, label, key):
        """The matmuls' budget by kind or layer, as `parts`, and then the time of their preparation."""
        entry, names = sides(race)[label], [self.matmuls[index][key] for index in race["matmuls"]]
        names = np.array(["outside the layers" if name is None else str(name) for name in names])
        nbytes = np.array([self.matmuls[index]["nbytes"] for index in race["matmuls"]])
        own = np.array(entry["matmul_ns"]) / 1e6
        prepared = np.array(entry.get("preparation_ns", 0 * own)) / 1e6
        rows = {}
        for name in map(str, dict.fromkeys(names)):
            at = names == name
            work, preparation = (np.median(each[:, at], axis=0).sum() for each in (own, prepared))
            rows[name] = (
                nbytes[at].sum(),
                work + preparation,
                (own + prepared)[:, at].sum(axis=1),
                preparation,
            )
        return rows | {"(remainder)": (0, ms(race, label) - sum(row[1] for row in rows.values()), None, 0)}
