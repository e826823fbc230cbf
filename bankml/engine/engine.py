"""A loaded model: its text tools, its kernels, and the ways to run it."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from bankml import hooks
from bankml.engine.generation import Listener, Reply, Stream, generate
from bankml.engine.prompt_cache import PromptCache
from bankml.engine.receipt import Provenance, plain_request
from bankml.engine.session import Session
from bankml.engine.settings import settings_of
from bankml.errors import BankmlError, log
from bankml.gguf import ModelFile, open_model
from bankml.gguf.importance import ImatrixChoice, imatrix_of
from bankml.hub.in_memory import Formats, with_formats
from bankml.hub.sources import resolve_source
from bankml.matmul.generic import GENERIC
from bankml.matmul.threads import Threads, resolve_threads
from bankml.matmul.tuned import winners
from bankml.model.binding import BoundModel, Pass, bind
from bankml.model.choice import Choice, Request, overrides_of, requested
from bankml.model.decoder import Decoder, checked_kv, read_decoder
from bankml.model.plan import Plan
from bankml.model.planning import plan_of, planned_kernels
from bankml.progress import DELAY_SECONDS, Bar
from bankml.text.chat import ChatTemplate, Messages
from bankml.text.checks import checked_count, checked_ids, checked_text
from bankml.text.length import refuse_far_too_long
from bankml.text.messages import plain_data
from bankml.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import pandas as pd

MAX_CONTEXT = 1 << 20
_WARM_UP_TOKENS = 1, 2, 64  # kernels have a form for a lone token, a short batch and a long one
_NOT_VARIABLES = "self", "messages", "tools", "special"


@dataclass(frozen=True)
class _Text:
    """Built on first use, so that a file with a vocabulary that we refuse can still be fed ids."""

    file: ModelFile
    rows: int

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self.file.metadata)
        if tokenizer.size != self.rows:
            raise BankmlError(f"the vocabulary has {tokenizer.size:,} tokens, but {self.rows:,} are embedded")
        return tokenizer

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.file.metadata, self.tokenizer)


def load(
    source: str | os.PathLike[str],
    kernels: Request | None = None,
    threads: int | None = None,
    context: int | None = None,
    *,
    prefill_threads: int | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    kv: str | None = None,
) -> "Engine":
    """`source` is a GGUF path, a Hugging Face folder or repository id, or "synthetic:NAME:FORMAT".

    `context` is the most tokens that a session may hold; by default, what the model was trained for.
    `threads` serves prompts too unless `prefill_threads` is given. By default both are what tuning found,
    or else the usable physical cores. Kernels are "fast" by default. A `plan`, or its file, sets the defaults
    of all of these. `kernels` is as in `Engine.with_kernels`. `kv` is the KV cache's type: F16, Q8_0 or Q4_0.
    """
    if plan is not None:
        plan = plan if isinstance(plan, Plan) else Plan.load(plan)
        if threads is None:
            threads, prefill_threads = plan.threads, prefill_threads or plan.prefill_threads
        context, kv = plan.context if context is None else context, plan.kv if kv is None else kv
    kv = checked_kv("F16" if kv is None else kv)
    requested(kernels)  # a slip should not wait for a download
    asked = [None if count is None else resolve_threads(count) for count in (threads, prefill_threads)]
    context = None if context is None else checked_count("context", context, 1, MAX_CONTEXT)
    file = open_model(resolve_source(source))
    decoder = read_decoder(file, context, kv)
    overrides = overrides_of(kernels, {})  # only now, as the model may declare the format of a file's kernel
    counts = _thread_counts(decoder, *asked)
    context = context or min(decoder.config.trained_context, MAX_CONTEXT)
    planned = None if plan is None else planned_kernels(plan, decoder, overrides)
    model = bind(decoder, overrides, counts.prefill, planned=planned)
    return Engine(_Text(file, decoder.vocabulary_size), model, counts, context, os.fspath(source))


def _thread_counts(decoder: Decoder, decode: int | None, prefill: int | None) -> Threads:
    if decode:
        return Threads(decode, prefill or decode)
    nbytes = Counter[str]()
    for site, tensor in decoder.matrices.items():
        nbytes[site.kind] += decoder.read_bytes(tensor)
    if winner := winners().get(nbytes.most_common(1)[0][0]):
        return Threads(winner.threads, prefill or winner.prefill_threads)
    return Threads(resolve_threads(None), resolve_threads(prefill))


def _take_prompt_options(options: dict[str, Any]) -> tuple[Any, bool, dict[str, Any]]:
    """Removes those of `Engine.stream` that shape the prompt: the tools, `special`, and the variables."""
    given, thinks = options.pop("template_variables", None), options.pop("enable_thinking", None)
    if not isinstance(given, Mapping | None):
        raise BankmlError(f"template_variables must be a dict, not {type(given).__name__}")
    thinking = {} if thinks is None else {"enable_thinking": thinks}
    return options.pop("tools", None), options.pop("special", False), {**(given or {}), **thinking}


class Engine:
    """Made by `bankml.load`. Its kernels never change: `with_kernels` gives another engine.

    `source`, `file`, `model`, `kernel_names`, `template`, `chat_ids`, `prompt_tokens`, `generate` and
    `stream_to` are the interface for bankml's own higher layers, and may change.
    """

    def __init__(self, text: _Text, model: BoundModel, threads: Threads, context: int, source: str) -> None:
        self.source = source  # as the user gave it
        self.threads, self.prefill_threads, self.context = threads.decode, threads.prefill, context
        self._text, self.file, self.model, self._threads = text, text.file, model, threads
        self._new_session = partial(Session, model, context, threads)
        self._cache = PromptCache(self._new_session)
        self.kernel_names: dict[str, list[str]] = {}
        for kind, name in dict.fromkeys((site.kind, kernel.name) for site, kernel in model.kernels.items()):
            self.kernel_names.setdefault(kind, []).append(name)
        if slow := [kind for kind, names in self.kernel_names.items() if GENERIC in names]:
            log.warning("%s tensors run on the slow generic kernel", ", ".join(slow))
        # A kernel that does not compile should fail here, and not in the middle of a reply.
        for tokens in Bar(_WARM_UP_TOKENS, "compiling kernels", delay=DELAY_SECONDS):
            Pass(model, model.decoder.new_states(tokens), tokens, 1, threads.for_tokens(tokens))

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def kv(self) -> str:
        """The type of its KV cache."""
        return self.model.decoder.kv

    @property
    def tokenizer(self) -> Tokenizer:
        return self._text.tokenizer

    @property
    def template(self) -> ChatTemplate:
        return self._text.template

    @property
    def kernels(self) -> "pd.DataFrame":
        """What runs where, a row for each matmul and op, in the order that they run."""
        import pandas as pd

        rows = [
            (
                site.name,
                *(("matmul", site.kind) if site.is_matmul else (site.kind, "")),
                kernel.name,
                kernel.order,
            )
            for site, kernel in self.model.kernels.items()
        ]
        return pd.DataFrame(rows, columns=["site", "op", "format", "kernel", "order"])

    @property
    def plan(self) -> Plan:
        """Its ops, shapes, options and kernels' names. `load(source, plan=...)` runs the same again."""
        return plan_of(self.model, self._threads, self.context)

    def with_kernels(self, kernels: Request | None = None, /, **by_format_or_op: Choice) -> "Engine":
        """A new engine on the same file. It shares the weights that need no repacking.

        `kernels` is a set, a kernel, or a dict from formats, ops or patterns such as "blk.*.ffn_down" to a
        set, a rung's name, a kernel or a function; or a list of these. "mine.py:NAME" stands for a kernel,
        and runs that file. Later choices win, and the rest stays as it is here.
        """
        overrides = overrides_of(kernels, by_format_or_op)
        model = bind(self.model.decoder, overrides, self.prefill_threads, self.model)
        return Engine(self._text, model, self._threads, self.context, self.source)

    def with_formats(
        self, formats: Formats, /, *, imatrix: ImatrixChoice = None, kernels: Request | None = None
    ) -> "Engine":
        """A new engine, with some matrices quantised again in memory. It shares all the others.

        `formats` is a dict from patterns such as "blk.*.ffn_down" to formats, of which later ones win; a
        recipe's file; or one format or mixture for the whole model. The weights come from the model's file,
        never from an earlier swap.
        """
        requested(kernels)
        return self._variant(with_formats(self.file, formats, imatrix_of(imatrix)), self.kv, kernels)

    def with_kv(self, kv: str) -> "Engine":
        """A new engine on the same weights, whose KV cache is F16, Q8_0 or Q4_0."""
        return self._variant(self.file, checked_kv(kv), None)

    def _variant(self, file: ModelFile, kv: str, kernels: Request | None) -> "Engine":
        decoder = read_decoder(file, self.context, kv)
        model = bind(decoder, overrides_of(kernels, {}), self.prefill_threads, self.model)
        return Engine(_Text(file, decoder.vocabulary_size), model, self._threads, self.context, self.source)

    def session(self) -> Session:
        return self._new_session()

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """The assistant's next turn. Takes the options of `stream`."""
        return self.stream(messages, **options).finish()

    def stream(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        special: bool = False,
        enable_thinking: bool | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Stream:
        """The assistant's next turn, piece by piece. Control tokens in messages stay text unless `special`.

        A last message that is the assistant's is continued. `options` are max_tokens, stop, logprobs,
        prompt_logprobs, logit_bias, ignore_eos and the fields of `bankml.text.Sampling`. Those default to the
        file's settings, and then to llama.cpp's.
        """
        options |= {"enable_thinking": enable_thinking, "template_variables": template_variables}
        return self.stream_to(Listener(), messages, tools=tools, special=special, **options)

    def complete(self, prompt: str | Iterable[int], *, special: bool = False, **options: Any) -> Reply:
        """Continues text, or token ids, with no chat template. Text gets a BOS if the model takes one."""
        ids, switches = self._completion_ids(prompt, special), {"special": True} if special else {}
        request = prompt if isinstance(prompt, str) else ids
        return self.generate(ids, options, request, switches, Listener()).finish()

    def reset(self) -> None:
        """Forgets the cached prompt, and frees its KV cache."""
        self._cache.clear()

    def __repr__(self) -> str:
        return (
            f"<Engine {self.name!r}: {self.model.summary}; {self.threads} threads, context {self.context:,}>"
        )

    def _repr_html_(self) -> str:
        return str(hooks.engine_html(self))

    def stream_to(self, listener: Listener, /, messages: Messages, **options: Any) -> Stream:
        tools, special, variables = _take_prompt_options(options)
        ids = self.chat_ids(messages, tools, special, variables)
        switches = variables | ({"special": True} if special else {})
        return self.generate(ids, options, plain_request(messages, tools), switches, listener)

    def prompt_tokens(self, messages: Messages, options: Mapping[str, Any]) -> int:
        """That `stream` would feed with these options."""
        return len(self.template._prompt(messages, *_take_prompt_options(dict(options))))

    def chat_ids(self, messages: Any, tools: Any, special: bool, variables: dict[str, Any]) -> list[int]:
        if taken := [name for name in variables if not isinstance(name, str) or name in _NOT_VARIABLES]:
            raise BankmlError(f"{taken[0]!r} cannot be the name of a template variable")
        return self._text.template._prompt(messages, tools, special, variables, self.context)

    def _completion_ids(self, prompt: str | Iterable[int], special: bool) -> list[int]:
        tokenizer = self.tokenizer
        if not isinstance(prompt, str):
            return checked_ids(prompt, tokenizer.size)
        refuse_far_too_long(tokenizer, [checked_text(prompt)], self.context)
        return tokenizer.with_bos(tokenizer.encode(prompt, special))

    def generate(
        self,
        prompt: list[int],
        options: dict[str, Any],
        request: Any,
        switches: dict[str, Any],
        listener: Listener,
    ) -> Stream:
        """`request` and `switches` are what the prompt was made from, for the receipt."""
        settings = settings_of(options, self.file.metadata)
        if not 0 < len(prompt) < self.context:
            raise BankmlError(
                f"the prompt has {len(prompt):,} tokens; in a context of {self.context:,} it needs from 1 to "
                f"{self.context - 1:,}, to leave room for a reply"
            )
        used = settings.recorded() | {"switches": plain_data(switches, "the template's variables")}
        used |= {} if self.kv == "F16" else {"kv": self.kv}
        provenance = Provenance(self.file, self.kernel_names, request, used, bool(self.model.faults))
        return generate(self._cache, self.tokenizer, prompt, settings, provenance, listener)
