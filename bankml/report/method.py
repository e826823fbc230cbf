"""What a report says of its terms and its method."""

from bankml.bench.records import DECODE, LADDER, PEER, WHOLE_MODEL, RunRecord
from bankml.report.document import Bullets, Folded, Paragraph
from bankml.report.rates import NEAR_FLOOR

_SETS = (
    "fast is bankml's default kernels, which add floats in whatever order is quickest; exact gives "
    "llama.cpp's bits."
)
FLOOR_TERM = "The floor is the time just to read the bytes."
ROOF_TERM = "The roof is the time just to do the int8 products."
_IN_SLICES = (
    "Contenders alternate in slices of milliseconds: a group of matrices, a token, or a block of a prompt. "
    "Their order is random, and each order is followed by its reverse. A round's time is the sum over slices "
    "of the mean of the middle half of that slice's turns.",
    "Quarter-second windows in which time was stolen are discarded and taken again.",
)
_STOPPING = (
    "A race stops when its intervals are as narrow as was asked, or its time is up, and only after 8, "
    "14, 22 or 34 rounds, where the intervals hold jointly 95% of the time. One that has no time for 8 takes "
    "up to 6, a count that is fixed beforehand.",
)
_PAGES = (
    "Between rounds, contenders exchange physical pages, so that none gains from where its weights lie.",
)
_IN_TURNS = ("Contenders and read patterns take turns within each round.",)
_EVERY_RUN = (
    "Each ratio is the median over rounds of the ratio within a round, so it need not be the quotient of two "
    "medians. From 5 rounds on it has the sign test's 95% interval, which covers the noise within this run.",
    "A contender has no speed if a kernel of its failed the conformance check, or if its results on this "
    "model are far from ggml's.",
    "On several threads, one side's workers stop spinning before the next side's are woken, and both sides' "
    "workers are kept off the main thread's CPU.",
    "GB/s counts the weights' bytes in the file, and 1 GB is 10^9 bytes. A section's floor is the best read "
    "pattern in its own rounds. A share over 100% is shown as 100%+.",
    "A budget's remainder brings the sum of its medians to the median token. Noise can make it negative.",
)
_WHOLE_MODEL = (
    "On the whole model, every side is warmed up, takes the same seeded random tokens and returns the last "
    "one's logits. No side samples, except in the token's budget. Decode's floor counts the KV cache too.",
    "llama.cpp runs in this process at its defaults, so it reads the mapped file or its own repacked copy on "
    "whatever pages the system gives. bankml asks for huge pages, which is part of any lead.",
)
_PEERS = (
    "A peer is launched afresh beside each round, for as many rounds as time allows, and is timed by its own "
    "clock. Its outputs and its build's instruction sets are not checked.",
)
_MATMULS = (
    "For matmuls alone, the baseline is one ggml graph of them, on its own threads, with each weight in the "
    "buffer that llama.cpp would choose (repacked or plain). Each side holds its own copy, and asks for huge "
    "pages. Unless the model fits the cache, every pass reads them from memory.",
    "Quantising activations and building tables is charged to those matmuls. bankml does it once for "
    "matrices that share an input; ggml does it within each node.",
    "A row is bound by memory if its kernel runs faster in cache than memory delivers, or if it reaches "
    f"{NEAR_FLOOR:.0%} of the floor. Otherwise it is bound by compute.",
)
_ROOF = (
    "The roof counts a product for each quantised weight and token, and in a whole model the output matrix "
    "for one token. Attention and float weights are not counted. A kernel that looks sums up can pass it.",
    "A compute-bound row is bound by int8 products if in cache it reaches half the roof, and otherwise by "
    "other instructions.",
)


def terms(record: RunRecord) -> Paragraph:
    roof = [ROOF_TERM] * any(race.peak for race in record.races)
    return Paragraph(" ".join([_SETS, FLOOR_TERM, *roof]))


def folded(record: RunRecord) -> Folded:
    whole = record.section(*WHOLE_MODEL)
    items = [
        *(_IN_SLICES if _ran_in_slices(record) else _IN_TURNS),
        *_PAGES * any(race.conditions.exchanged_pages for race in record.races),
        *_STOPPING * any(race.precision for race in record.races),
        *_EVERY_RUN,
        *_WHOLE_MODEL * bool(whole),
        *_PEERS * any(race.with_role(PEER) for race in whole),
        *_MATMULS * bool(record.section(DECODE, LADDER)),
        *_ROOF * any(race.peak for race in record.races),
        *record.model.notes,
    ]
    return Folded("Method", [Bullets(items)])


def _ran_in_slices(record: RunRecord) -> bool:
    """Older runs alternated whole passes, and recorded none of these."""
    return any(
        race.precision or race.peak or race.conditions.discarded_seconds or race.conditions.exchanged_pages
        for race in record.races
    )
