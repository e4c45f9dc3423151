"""`generate --chat`: a conversation in a terminal, or a turn for each line of a pipe."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jspec.cli import command
from jspec.result import Result
from jspec.text.colours import printable
from jspec.text.prompts import PromptError
from jspec.text.textfile import open_text

if TYPE_CHECKING:
    from jspec.interface.requests import Request
    from jspec.llm import LLM

NEW_TOKENS = 4096  # `generate`'s own default would end most thinking before the answer began
HELP = "/new starts afresh, and Ctrl-C stops an answer. Ctrl-D or /exit ends. End a line with \\ to go on in the next"
COMMAND = re.compile(r"/[a-z?]+")  # a path, or a word with more after it, is a message
DIM, NORMAL = "\x1b[2m", "\x1b[0m"


class TerminalChat:
    def __init__(self, llm: "LLM", options: Mapping[str, Any], system: str | None) -> None:
        if llm.tokenizer is None or not llm.tokenizer.chat_template:
            raise ValueError("--chat needs a model with a chat template: name an instruct model, or give one prompt")
        self._llm = llm
        self._options: dict[str, Any] = {"max_new_tokens": _default_length(llm), **options}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages: list[Any] = list(self._opening)

    def run(self, encoding: str | None = None) -> bool:
        """Returns whether the chat went as its input asked. A person at a terminal has seen what did not."""
        is_typed = sys.stdin.isatty()
        if is_typed:
            _note(HELP)
        all_answered = True
        for text in _joined(_typed_lines() if is_typed else _piped_lines(encoding)):
            word = text.strip()
            if word in ("/exit", "/quit", "/bye"):
                break
            if word in ("/new", "/clear"):
                self._messages = list(self._opening)
                _note("This is a new chat")
            elif COMMAND.fullmatch(word):
                _note(HELP)
            elif word:
                try:
                    self._turn(text)
                except ValueError as error:
                    command.report(str(error))
                    all_answered = False
        return is_typed or all_answered

    def _turn(self, text: str) -> None:
        messages = [*self._messages, {"role": "user", "content": text}]
        try:
            request = self._llm.submit(messages, **self._options)
        except PromptError as error:
            way_out = ". /new starts afresh" if self._messages != self._opening else ""
            raise ValueError(f"the chat cannot take this message, since with it {error.cause}{way_out}") from error
        except KeyboardInterrupt:
            _note("Stopped")
            return
        result = _shown(request)
        if result.message["content"]:  # a turn that was stopped in its thinking is forgotten, and can be asked again
            self._messages = [*messages, result.message]
        if result.finish_reason == "cancelled":
            _note("Stopped")
        elif result.finish_reason == "length":
            _note(self._why_cut(result))

    def _why_cut(self, result: Result) -> str:
        if result.stats.prompt_tokens + len(result.tokens) >= self._llm.max_length:
            return f"The context of {self._llm.max_length:,} tokens is full: /new starts afresh"
        return f"The answer was cut short at {len(result.tokens):,} tokens: raise --max-new-tokens"


class Screen:
    """Shows one reply. The thinking is dim in a terminal, and otherwise on stderr, so that stdout has only answers."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._is_thinking = False

    def show(self, reasoning: str | None, content: str | None) -> None:
        if reasoning:
            if not self._is_thinking:
                self._show_thinking("Thinking: ")
            self._is_thinking = True
            self._show_thinking(printable(reasoning))
        if content:
            self._end_thinking()
            print(printable(content), end="", flush=True)

    def end(self) -> None:
        self._end_thinking()
        print("\n" if self._is_terminal else "", flush=True)

    def _end_thinking(self) -> None:
        if self._is_thinking:
            self._show_thinking("\n\n")
        self._is_thinking = False

    def _show_thinking(self, text: str) -> None:
        if self._is_terminal:
            print(DIM + text + NORMAL, end="", flush=True)
        else:
            print(text, end="", file=sys.stderr, flush=True)


def _shown(request: "Request") -> Result:
    """Streams a reply until it ends, or until Ctrl-C. The result holds what was written by then."""
    screen = Screen()

    async def stream() -> None:
        async for delta in request.deltas():
            screen.show(delta.reasoning, delta.content)

    try:
        # With asyncio the engine steps on its own thread, where Ctrl-C cannot break into a step and cost the cache.
        asyncio.run(stream())
    except KeyboardInterrupt:
        if not sys.stdin.isatty():  # the pipe's next line would start at once
            raise
    finally:
        request.cancel()
        screen.end()
    return request.result()


def _default_length(llm: "LLM") -> int:
    """A request is refused if its prompt and its longest answer could not fit the cache together."""
    cache_tokens = llm.settings["cache_tokens"]
    if cache_tokens is None:
        return NEW_TOKENS
    return max(1, min(NEW_TOKENS, cache_tokens // 4))


def _typed_lines() -> Iterator[str | None]:
    """None stands for Ctrl-C, which drops what was typed."""
    with contextlib.suppress(ImportError):  # Windows has its own line editing
        import readline  # `input` uses it once it is imported

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
    prompt = ">>> "
    while True:
        try:
            line = _ask(prompt)
        except EOFError:
            _note("")
            return
        except KeyboardInterrupt:
            _note("")
            line = None
        prompt = "... " if line and line.endswith("\\") else ">>> "
        yield line


def _ask(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _piped_lines(encoding: str | None) -> Iterator[str]:
    with open_text("-", encoding) as stream:
        for line in stream:
            yield line.removesuffix("\n")


def _joined(lines: Iterator[str | None]) -> Iterator[str]:
    """A line that ends with a backslash goes on in the next."""
    begun = ""
    for line in lines:
        if line is None:
            begun = ""
        elif line.endswith("\\"):
            begun += line[:-1] + "\n"
        else:
            yield begun + line
            begun = ""
    if begun:
        yield begun


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
