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
_EVERY_RUN = (
    "A contender has no speed if a kernel of its failed the conformance check, or if its results on this "
    "model are far from ggml's.",
    "Contenders and read patterns take turns in rotating order. Each ratio is the median over rounds of the "
    "ratio within a round, with an order-statistic interval from 5 rounds on. So it need not be the quotient "
    "of two medians.",
    "On several threads, a pause lets one side's workers stop spinning before the next side's are woken, and "
    "both sides' workers are kept off the main thread's CPU.",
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
    "pages. Unless the model fits the cache, the cache is emptied before each round.",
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
        *_EVERY_RUN,
        *_WHOLE_MODEL * bool(whole),
        *_PEERS * any(race.with_role(PEER) for race in whole),
        *_MATMULS * bool(record.section(DECODE, LADDER)),
        *_ROOF * any(race.peak for race in record.races),
        *record.model.notes,
    ]
    return Folded("Method", [Bullets(items)])
