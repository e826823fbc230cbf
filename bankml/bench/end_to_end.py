"""Times a prompt and the decoding after it, on the whole model."""

from collections.abc import Iterator, Sequence

from bankml.bench.logits import Work
from bankml.bench.records import END_TO_END_DECODE, Race
from bankml.bench.whole import WARM_UP_PROMPT, WholeRaces
from bankml.bench.whole_contenders import ModelContender
from bankml.engine import Session
from bankml.matmul.threads import Threads
from bankml.model.states import BATCH_TOKENS


def measure(whole: WholeRaces, sides: Sequence[ModelContender], threads: Threads) -> Iterator[Race]:
    config = whole.config
    prompt, tokens = config.ids(0, config.lengths.prompt), config.lengths.decode
    whole.progress.stage("Warming up")
    for side in sides:
        side.session.feed(prompt[:WARM_UP_PROMPT])
        if isinstance(side.session, Session):  # a batch of another size may have other kernels to compile
            for size in {min(len(prompt), BATCH_TOKENS), (len(prompt) - 1) % BATCH_TOKENS + 1}:
                side.session.pass_of(size)
    prefill, prefill_samples = whole.prefill(sides, threads.prefill, prompt)
    decode, decode_samples = whole.decode(END_TO_END_DECODE, sides, threads.decode, tokens, len(prompt))
    for race, samples, decoded in (prefill, prefill_samples, 0), (decode, decode_samples, tokens):
        logits = [own[-1].result for own in samples[: len(sides)]]
        yield whole.compared(race, Work(race.section, len(prompt), decoded, config.ids), sides, logits)
