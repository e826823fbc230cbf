"""The whole model's figures in plain sentences. They are about the largest thread count."""

from collections.abc import Iterator

import pandas as pd

from bankml.bench.records import DEPTH, END_TO_END_DECODE, END_TO_END_PREFILL, GGML, OURS, PEER, RunRecord
from bankml.report import whole_tables
from bankml.report.budget import REMAINDER
from bankml.report.frames import figures
from bankml.report.wording import Row, against, best_baseline, counted, unverified

_NAMED_SHARE = 0.02  # smaller parts of a token are left to its table


def paragraphs(record: RunRecord) -> list[str]:
    speeds = whole_tables.end_to_end(record)
    parts = [] if speeds.empty else [_end_to_end(record, speeds), _other_contenders(speeds)]
    texts = [text for part in (*parts, [*_token(record), *_depth(record)]) if (text := " ".join(part))]
    return [text + unverified(record) * (place == 0) for place, text in enumerate(texts)]


def _last_race(rows: pd.DataFrame, section: str) -> list[Row]:
    own = rows[rows["section"] == section]
    return own[own["threads"] == own["threads"].max()].to_dict("records")


def _rate(row: Row) -> str:
    return figures(row["tokens_per_s"])


def _beside_llama(rows: list[Row], table: pd.DataFrame) -> str:
    llama = next((row for row in rows if row["role"] == GGML), None)
    if llama is None:
        return "."
    same_work = table[(table["section"] == llama["section"]) & (table["depth"] == llama["depth"])]
    text = f", and {llama['contender']} {_rate(llama)}: {against(rows[0], llama['contender'])}."
    return text + best_baseline(same_work, rows[0])


def _end_to_end(record: RunRecord, speeds: pd.DataFrame) -> Iterator[str]:
    model = "this synthetic model" if record.model.synthetic else "this model"
    if decode := _last_race(speeds, END_TO_END_DECODE):
        ours = decode[0]
        yield (
            f"On {counted(ours['threads'], 'thread')}, bankml's {ours['contender']} kernels decode {model} "
            f"at {_rate(ours)} tokens a second after a prompt of {ours['depth']:,}"
            + _beside_llama(decode, speeds)
        )
        if not record.section(END_TO_END_DECODE)[-1].in_cache:
            that = "That" if speeds["threads"].nunique() == 1 else f"Their {_rate(ours)}"
            yield (
                f"{that} is {ours['share_of_floor']:.0%} of the {figures(ours['floor_tokens_per_s'])} tokens "
                "a second that memory allows."
            )
    if prefill := _last_race(speeds, END_TO_END_PREFILL):
        threads = prefill[0]["threads"]
        same = decode and decode[0]["threads"] == threads and speeds["threads"].nunique() == 1
        where = "" if same else f" on {counted(threads, 'thread')}"
        beside = _beside_llama(prefill, speeds)
        yield f"They read the prompt{where} at {_rate(prefill[0])} tokens a second{beside}"


def _other_contenders(speeds: pd.DataFrame) -> Iterator[str]:
    for section, verb in (END_TO_END_DECODE, "Decoding"), (END_TO_END_PREFILL, "On the prompt"):
        rows = _last_race(speeds, section)
        llama = next((row["contender"] for row in rows if row["role"] == GGML), None)
        for row in rows[1:]:
            if row["role"] == OURS:
                ratio = f", {against(row, llama)}" if llama else ""
                yield f"{verb}, the {row['contender']} kernels reach {_rate(row)}{ratio}."
            elif row["role"] == PEER:
                differs = (
                    "" if row["depth"] == rows[0]["depth"] else " from an empty cache, which is less work"
                )
                yield (
                    f"{verb}, {row['contender']} reaches {_rate(row)}{differs}; the {rows[0]['contender']} "
                    f"kernels are {against(row, row['contender'], 'lead')}."
                )


def _token(record: RunRecord) -> Iterator[str]:
    rows = whole_tables.token(record)
    if rows.empty:
        return
    threads, contender = rows["threads"].max(), rows["contender"].iloc[0]
    rows = rows[(rows["threads"] == threads) & (rows["contender"] == contender)]
    for depth in dict.fromkeys((rows["depth"].min(), rows["depth"].max())):
        own = rows[rows["depth"] == depth]
        shares = own.groupby("group")["share_of_token"].sum().drop(REMAINDER).sort_values(ascending=False)
        named = ", ".join(f"{group} {share:.0%}" for group, share in shares.items() if share >= _NAMED_SHARE)
        yield (
            f"At a depth of {depth:,}, a whole token with its sampling takes {figures(own['ms'].sum())} ms "
            f"on the {contender} kernels and {counted(threads, 'thread')}: {named}."
        )


def _depth(record: RunRecord) -> Iterator[str]:
    rows = whole_tables.depth(record)
    if not rows.empty:
        deepest = _last_race(rows[rows["depth"] == rows["depth"].max()], DEPTH)
        yield (
            f"At a depth of {deepest[0]['depth']:,}, the {deepest[0]['contender']} kernels decode "
            f"{_rate(deepest[0])} tokens a second{_beside_llama(deepest, rows)}"
        )
