"""Times decoding at each depth of the KV cache."""

from collections.abc import Sequence

from bankml.bench.logits import Work
from bankml.bench.options import END_TO_END
from bankml.bench.records import DEPTH, GGML, Race
from bankml.bench.whole import WARM_UP_PROMPT, WholeRaces
from bankml.bench.whole_contenders import ModelContender


def measure(whole: WholeRaces, sides: Sequence[ModelContender], threads: int) -> list[Race]:
    config, tokens = whole.config, whole.config.lengths.sweep_tokens
    depths = whole.descending(sides, config.lengths.sweep_depths)
    races = [whole.decode(DEPTH, sides, threads, tokens, depth)[0] for depth in depths][::-1]
    if races and sides[-1].role == GGML and END_TO_END not in config.options.sections:
        # The sides' random caches differ, so the timed logits cannot be compared.
        prompt = min(WARM_UP_PROMPT, max(1, config.cells - 1))
        work = Work(DEPTH, prompt, min(1, config.cells - prompt), config.ids)
        races[0] = whole.compared(races[0], work, sides, [work.logits(s.session, 0) for s in sides])
    return races
