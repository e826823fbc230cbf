"""Loads the whole model for each contender, runs the sections that need it, and frees it."""

from collections.abc import Sequence
from contextlib import ExitStack

from bankml.bench import depth, end_to_end, token_budget
from bankml.bench.kernel_sets import KernelSet
from bankml.bench.options import END_TO_END
from bankml.bench.records import Race, Skipped
from bankml.bench.whole import WholeRaces
from bankml.bench.whole_contenders import LLAMA_CPP, bound_models, llama_model, our_model
from bankml.errors import BankmlError
from bankml.model.plan import Plan
from bankml.model.planning import plan_of
from bankml.reference.llama import LlamaCpp


def run_whole_model(
    whole: WholeRaces, kernel_sets: Sequence[KernelSet], with_llama: bool
) -> tuple[list[Race], dict[str, Plan]]:
    """The races, and each kernel set's plan."""
    config, races = whole.config, list[Race]()
    whole.progress.stage("Loading the model")
    most = config.thread_counts[-1]
    labels = (each.label for each in kernel_sets)
    models = dict(zip(labels, bound_models(config.decoder, kernel_sets, most.prefill), strict=True))
    plans = {label: plan_of(model, most, config.context) for label, model in models.items()}
    with ExitStack() as stack:
        llama = _open_llama(whole, stack) if with_llama and config.has_a_baseline else None
        whole.drop_peers_that_do_not_fit()
        for threads in config.thread_counts:
            ours = [
                our_model(label, model, config.cells, threads, config.jobs) for label, model in models.items()
            ]
            sides = ours + ([llama_model(llama, threads)] if llama else [])
            if END_TO_END in config.options.sections:
                races += end_to_end.measure(whole, sides, threads)
            races += token_budget.measure(whole, ours, threads.decode)
            if threads in config.sweep_counts:
                races += depth.measure(whole, sides, threads.decode)
    return races, plans


def _open_llama(whole: WholeRaces, stack: ExitStack) -> LlamaCpp | None:
    whole.progress.stage(f"Loading {LLAMA_CPP}")
    context = whole.config.decoder.config.same_rope_context(whole.config.cells)
    try:
        path, kv = whole.config.file.path, whole.config.decoder.kv
        return stack.enter_context(LlamaCpp(path, 1, context, pausable=True, kv=kv))
    except BankmlError:  # its message names the file's path
        whole.skipped.append(Skipped(LLAMA_CPP, "it could not load this file"))
        return None
