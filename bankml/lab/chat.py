"""The chat panel."""

import os
import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import ipywidgets as widgets

from bankml.conformance.result import named_with_code
from bankml.engine import Engine, Reply, load
from bankml.engine.generation import Listener
from bankml.lab.background import Background, Checkpoint, as_text, as_warning
from bankml.lab.conversations import conversation_of, usage_line
from bankml.lab.displays import fault_notices
from bankml.lab.picker import Panel, Picker

_REDRAW_SECONDS = 0.05  # Jupyter drops messages from a kernel that sends a thousand a second
_BUBBLE = "padding:.4em .8em;margin:.2em 0;border-radius:6px;color:#1c2430;background:"
_QUESTION, _ANSWER, _NOTE = f"{_BUBBLE}#e3eefa", f"{_BUBBLE}#f3f4f6", "font-size:.85em;opacity:.75"


def _shown(thinking: str, content: str) -> str:
    return (as_text(thinking, f"{_NOTE};font-style:italic") if thinking else "") + as_text(content, _ANSWER)


class Chat(Panel):
    """Talks to a model. The menus take effect from the next turn. `options` are those of `Engine.stream`.

    The menus also offer the kernels in `namespace`, which by default is the notebook's.
    A `persona`, or its folder, gives the system prompt and the earlier turns, and keeps each new one.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Engine,
        *,
        system: str | None = None,
        persona: Any = None,
        namespace: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._conversation = conversation_of(system, persona)
        self._loaded = self.engine = model if isinstance(model, Engine) else load(model)
        self._options = options
        self.messages: list[dict[str, Any]] = []
        self.replies: list[Reply] = []

        self._background, self._picker = Background("Stop"), Picker(namespace)
        self._picker.show(self.engine)
        self._transcript = widgets.VBox()
        self._input = widgets.Text(placeholder="Your message", layout={"flex": "1"})
        self._input.on_msg(
            lambda _, content, __: self._submit() if content.get("event") == "submit" else None
        )
        send = widgets.Button(description="Send", button_style="primary")
        clear = widgets.Button(description="Clear")
        send.on_click(lambda _: self._submit())
        clear.on_click(lambda _: self._background.start(self._clear))
        self.children = (
            self._picker,
            self._transcript,
            self._background.error,
            widgets.HBox([self._input, send, self._background.cancel_button, clear]),
            self._background.status,
        )

    def send(self, text: str) -> None:
        """Returns at once. A reply that is still being written is stopped first."""
        self._background.start(partial(self._answer, text))

    def _submit(self) -> None:
        text, self._input.value = self._input.value, ""
        if text.strip():
            self.send(text)

    def _clear(self, _: Checkpoint) -> None:
        self._conversation.clear()
        self.messages, self.replies, self._transcript.children = [], [], ()
        self._background.say("")

    def _answer(self, text: str, checkpoint: Checkpoint) -> None:
        """A turn that fails or is stopped stays on the page, but not in what the model is told."""
        warning, answer, note = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._transcript.children += widgets.HTML(as_text(text, _QUESTION)), warning, answer, note
        question = {"role": "user", "content": text}
        try:
            self._background.say("Preparing the kernels…")
            self.engine = self._picker.applied_to(self._loaded)
            warning.value = "".join(as_warning(str(notice)) for notice in fault_notices(self.engine))
            reply = self._stream(
                self._conversation.prompt(self.engine, text, self._options), answer, checkpoint
            )
            checkpoint()
            self._conversation.add(text, reply)
        except BaseException:
            note.value = as_text("Unfinished, and left out of the conversation.", _NOTE)
            raise
        sites = self.engine.model.kernels
        kernels = dict.fromkeys(f"{site.kind} {named_with_code(kernel)}" for site, kernel in sites.items())
        note.value = as_text(f"{usage_line(reply)}; {', '.join(kernels)}", _NOTE)
        self.messages += question, reply.message
        self.replies.append(reply)
        self._background.say("")

    def _stream(self, messages: list[dict[str, Any]], answer: widgets.HTML, checkpoint: Checkpoint) -> Reply:
        self._background.say("Reading the prompt…")
        said, drawn = {"thinking": "", "content": ""}, 0.0
        listener = Listener(lambda _: checkpoint())  # before each batch of the prompt, and after each token
        with closing(self.engine.stream_to(listener, messages, **self._options)) as stream:
            for channel, part in stream.parts():
                said[channel] += part
                if time.monotonic() - drawn > _REDRAW_SECONDS:
                    answer.value, drawn = _shown(**said), time.monotonic()
                    self._background.say("Writing…")
            answer.value = _shown(**said)
            return stream.finish()
