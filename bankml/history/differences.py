"""What, other than speed, sets two groups of runs apart."""

from collections.abc import Iterator, Sequence

from bankml.bench.records import RunRecord
from bankml.history.documents import Document, run_records
from bankml.history.facts import NOT_RECORDED, TOPICS, Facts, facts, of_one_contender
from bankml.history.views import listed
from bankml.report.wording import span

_FEW = 3  # of what one side lacks, as the other side's text lists it all
_FREQUENCY_GAP = 1.05  # a reading wanders by less than this


def differences(a: Sequence[Document], b: Sequence[Document]) -> Iterator[str]:
    sides = [[facts(document) for document in side] for side in (a, b)]
    # Each build of llama-bench has its own fields. Between bankml's runs, a missing fact may hide a change.
    ours = run_records([*a, *b])
    all_ours, optional = len(ours) == len(a) + len(b), set().union(*map(of_one_contender, ours))
    for topic, verb in TOPICS.items():
        names = dict.fromkeys(name for side in sides for run in side for name in run[topic])
        texts = (_difference(sides, topic, name, all_ours and name not in optional) for name in names)
        if found := list(filter(None, texts)):
            yield f"{topic} {verb}: {'; '.join(found)}."
    yield from _frequencies(a, b)
    if len({document.summary.kind for document in (*a, *b)}) > 1:
        yield (
            "llama-bench records neither the model's hash nor its own build's instructions. Check that both "
            "sides measured the same file, and that llama-bench was built for this CPU."
        )
    for letter, side in zip("AB", (a, b), strict=True):
        for document in side:
            if isinstance(document.content, RunRecord) and (reasons := document.content.invalid_reasons):
                yield f"Run {document.short_id} in {letter} is invalid: {'; '.join(reasons)}."
    if {document.summary.id for document in a} & {document.summary.id for document in b}:
        yield "The same run is on both sides."


def _difference(sides: Sequence[Sequence[Facts]], topic: str, name: str, expected: bool) -> str | None:
    absent = NOT_RECORDED if expected else None
    in_a, in_b = (
        list(dict.fromkeys(value for run in side if (value := run[topic].get(name, absent)) is not None))
        for side in sides
    )
    values = {*in_a, *in_b}
    if len(values) < 2:
        return None
    # Of long lists, such as a CPU's features, only what they do not all share is worth reading.
    lists = [value for value in values if isinstance(value, frozenset)]
    shared = frozenset.intersection(*lists) if lists else frozenset()

    def shown(value: str | frozenset[str]) -> str:
        if isinstance(value, str):
            return value
        if len(lists) == 1:
            return "present"
        own, lacking = sorted(value - shared), sorted(frozenset.union(*lists) - value)
        return f"with {' '.join(own)}" if own else f"without {listed(lacking, _FEW, ' ')}"

    texts = (" or ".join(map(shown, side)) or "not stated" for side in (in_a, in_b))
    return "{} is {} in A, and {} in B".format(name, *texts)


def _frequencies(a: Sequence[Document], b: Sequence[Document]) -> Iterator[str]:
    in_a, in_b = (
        [mhz for run in run_records(side) for race in run.races if (mhz := race.conditions.frequency_mhz)]
        for side in (a, b)
    )
    if in_a and in_b and max(min(in_a) / max(in_b), min(in_b) / max(in_a)) > _FREQUENCY_GAP:
        yield f"The CPU ran at {span(in_a, '{:,.0f}')} MHz in A, and at {span(in_b, '{:,.0f}')} MHz in B."
