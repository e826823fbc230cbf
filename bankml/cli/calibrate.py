import argparse
from collections.abc import Iterator, Sequence
from statistics import median

from bankml import reference
from bankml.bench import calibration, machine
from bankml.bench.calibration import Headline, Trial
from bankml.bench.measure import file_of
from bankml.bench.options import RACE_SECONDS, checked_share, options_of
from bankml.bench.statistics import CONFIDENCE, Ratio, exceeds_rate
from bankml.cli.common import say
from bankml.errors import BankmlError
from bankml.matmul.threads import resolve_threads
from bankml.text.checks import checked_count

CAUGHT_SHARE, AGREEMENT = 0.9, 0.05  # what a machine must manage
_MOST_RACES, _MOST_PROCESSES = 1000, 100
_PROMPT, _DECODE = 128, 32  # short enough for a race to end within its time limit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        default="synthetic:bonsai-1.7b:Q4_0",
        metavar="SOURCE",
        help="default: %(default)s",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: all cores")
    parser.add_argument("--slowdown", default="3%", metavar="P", help="to plant (default: 3%%)")
    parser.add_argument("--races", type=int, default=20, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--processes",
        type=int,
        default=5,
        metavar="N",
        help="that repeat the headline (default: %(default)s)",
    )
    parser.add_argument("--precision", metavar="P", help="at which a race stops (default: 1%%)")
    parser.add_argument(
        "--seconds",
        type=float,
        default=RACE_SECONDS,
        metavar="S",
        help="a race's limit (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    options = options_of(
        prompt=_PROMPT, decode=_DECODE, precision=arguments.precision, seconds=arguments.seconds
    )
    slowdown, threads = checked_share("slowdown", arguments.slowdown), resolve_threads(arguments.threads)
    races = checked_count("races", arguments.races, 0, _MOST_RACES)
    processes = checked_count("processes", arguments.processes, 0, _MOST_PROCESSES)
    if processes == 1 or not (races or processes):
        raise BankmlError("calibrating takes at least one race, or at least two processes")
    file, host = file_of(arguments.source, True), machine.describe_machine()
    baseline = reference.build_info().name if reference.available() else "no llama.cpp"
    cpu = f"{host.cpu} (family {host.cpu_family}, model {host.cpu_model})"
    weights = ", with synthetic weights" * file.synthetic
    say(f"{file.name}{weights}; {cpu}; threads: {threads}; {baseline}")
    trials, headlines = list[Trial](), list[Headline]()
    for trial in calibration.trials(file, threads, races, slowdown, options) if races else ():
        trials.append(trial)
        _tell(f"Race {len(trials)}: twin {_shown(trial.twin)}, slowed {_shown(trial.slowed)}", trial)
    for one in calibration.headlines(file, threads, processes if reference.available() else 0, options):
        headlines.append(one)
        decode = f"{_shown(one.decode)} with memory at {one.gb_per_s:.1f} GB/s"
        _tell(f"Process {len(headlines)}: decode {decode}, prefill {_shown(one.prefill)}", one)
    if processes and not headlines:
        print("The headline was not repeated, as it is a ratio to llama.cpp.")
    findings = [*_of_trials(trials), *_of_headlines(headlines)]
    print("", *(f"{'Met' if met else 'MISSED'}: {finding}" for met, finding in findings), sep="\n")
    return 0 if findings and all(met for met, _ in findings) else 1


def _shown(ratio: Ratio) -> str:
    return f"{ratio.median:.3f}x ({ratio.low:.3f} to {ratio.high:.3f})"


def _tell(line: str, outcome: Trial | Headline) -> None:
    say(line + "".join(f"; invalid: {why}" for why in outcome.invalid_reasons[:1]), flush=True)


def _of_trials(trials: Sequence[Trial]) -> Iterator[tuple[bool, str]]:
    """An invalid race draws no conclusion, so it neither catches anything nor raises a false alarm."""
    if not trials:
        return
    valid = [trial for trial in trials if not trial.invalid_reasons]
    caught = sum(trial.slowed.verdict == "slower" for trial in valid)
    alarms = sum(trial.twin.verdict != "no difference" for trial in valid)
    kernels = ", ".join(f"{format} {name}" for format, name in trials[0].kernels.items())
    seconds = [trial.seconds for trial in trials]
    yield (
        caught >= CAUGHT_SHARE * len(trials),
        f"{trials[0].planted:.1%} more work for {kernels} was called slower in {caught} of {len(trials)} "
        f"races (wanted: {CAUGHT_SHARE:.0%}). The median race took {median(seconds):.0f} s, and the longest "
        f"{max(seconds):.0f} s.",
    )
    yield (
        bool(valid) and not exceeds_rate(alarms, len(valid), 1 - CONFIDENCE),
        f"A twin was called different in {alarms} of {len(valid)} valid races (stated: {1 - CONFIDENCE:.0%})."
        f" The median interval was {median(trial.twin.half_width for trial in trials):.2%} each way.",
    )


def _of_headlines(headlines: Sequence[Headline]) -> Iterator[tuple[bool, str]]:
    valid = [one for one in headlines if not one.invalid_reasons]
    for name in ("decode", "prefill") if headlines else ():
        ratios = [getattr(one, name).median for one in valid]
        if len(ratios) < 2:
            yield False, f"Too few processes had a valid run to compare their {name} ratios."
        else:
            spread = max(ratios) / min(ratios) - 1
            cause = _memory_moved(valid) if name == "decode" and spread > AGREEMENT else ""
            yield (
                spread <= AGREEMENT,
                f"The {name} ratios of {len(ratios)} fresh processes run from {min(ratios):.3f}x to "
                f"{max(ratios):.3f}x, {spread:.1%} apart (wanted: {AGREEMENT:.0%}).{cause}",
            )


def _memory_moved(headlines: Sequence[Headline]) -> str:
    least, *_, most = sorted(headlines, key=lambda one: one.decode.median)
    if most.gb_per_s <= (1 + AGREEMENT) * least.gb_per_s:
        return ""
    return (
        f" Memory read {least.gb_per_s:.1f} GB/s for the lowest and {most.gb_per_s:.1f} GB/s for the highest."
        " Pairing cannot cancel that when it binds only one side, so quote a ratio with its floor."
    )
