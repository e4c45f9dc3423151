"""Runs a command: flags over a preset, results on stdout, and a user's mistake as one line with exit status 2."""

import argparse
import contextlib
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

from jspec.cli import flags
from jspec.cli.output import NamedStdout
from jspec.cli.presets import read_preset
from jspec.runtime.validation import did_you_mean, first_line
from jspec.text.colours import printable
from jspec.text.prompt_files import Entry, read_prompts
from jspec.text.prompts import PromptError

Values = dict[str, Any]


class Parser(argparse.ArgumentParser):
    """Flags that are not given are left out, so that defaults live in the library alone."""

    def __init__(self, command: str, description: str | None, default_preset: str | None = "default") -> None:
        self.arguments: list[argparse.Action] = []  # argparse keeps its own list private
        super().__init__(
            prog=f"python -m jspec.{command}",
            usage="%(prog)s [options]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.default_preset = default_preset
        self.unread: Collection[str] = ()  # settings of other commands that a preset may hold
        self.add_argument("--config", metavar="NAME|FILE", help="a YAML preset, which flags override")

    def add_argument(self, *names: str, **form: Any) -> argparse.Action:
        action = super().add_argument(*names, **form)
        self.arguments.append(action)
        return action

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def values(self, arguments: Sequence[str] | None) -> Values:
        """Without `--model` or `--config`, the preset is the default one."""
        words = list(sys.argv[1:] if arguments is None else arguments)
        known_flags = {flag for action in self.arguments for flag in action.option_strings}
        for at in reversed(range(1, len(words))):  # a switch takes its own word, and leaves any other for the prompt
            if (joined := "=".join(words[at - 1 : at + 1])) in known_flags:
                words[at - 1 : at + 1] = [joined]
        namespace, unknown = self.parse_known_args(words)
        if word := next((word for word in unknown if word.startswith("-")), None):
            raise ValueError(f"{word} is not a flag: {did_you_mean(word.split('=')[0], known_flags)}")
        if unknown:
            raise ValueError(f"did not expect {unknown[0]!r}: put several words in quotes, and a value after its flag")
        given = vars(namespace)
        name = given.pop("config", None if "model" in given else self.default_preset)
        values = ({} if name is None else read_preset(name, self.arguments, self.unread)) | given
        if values.get("model") is None and self.default_preset:
            raise ValueError(f"the preset {name} names no model: add --model")
        return values


def entries(values: Values) -> list[Entry]:
    """Those of `--prompts`, if it was given."""
    return read_prompts(values["prompts"], encoding=values.get("encoding")) if "prompts" in values else []


@contextlib.contextmanager
def locating(entries: Sequence[Entry]) -> Iterator[None]:
    """Names a bad prompt by its file and line."""
    try:
        yield
    except PromptError as error:
        if not entries:
            raise
        raise ValueError(f"{entries[error.index].where}: {error.cause}") from error


@contextlib.contextmanager
def logging_at(level: int) -> Iterator[None]:
    """Shows the library's messages on stderr, wherever a progress bar has redirected that."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print(printable(record.getMessage()), file=sys.stderr)

    logger = logging.getLogger("jspec")
    before = logger.level, logger.propagate, logger.handlers
    logger.propagate, logger.handlers = False, [Handler()]
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]


def run(main: Callable[[], int | None]) -> None:
    """`main` may return an exit status."""
    logging.getLogger("huggingface_hub").addFilter(lambda record: record.levelno >= logging.ERROR)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # type: ignore[assignment]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a character that the locale lacks should not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.redirect_stdout(NamedStdout(sys.stdout)):
            status = main()
            sys.stdout.flush()
    except BrokenPipeError:
        sys.exit(141)
    except KeyboardInterrupt:
        print(file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(130)  # a normal exit would wait for a compiler that is still running
    except (ValueError, OSError) as error:
        if os.environ.get("JSPEC_TRACEBACK"):
            raise
        report(str(error))
        sys.exit(2)
    if status:
        sys.exit(status)


def report(error: str) -> None:
    print("error:", printable(" ".join(error.split())), file=sys.stderr)


@contextlib.contextmanager
def joined(values: Values) -> Iterator[bool]:
    """Connects to the other processes, if the flags name any. Yields whether this is the one that prints results."""
    if not (settings := flags.pick(values, flags.HOSTS)):
        yield True
        return
    import jax

    from jspec.parallel import hosts

    hosts.connect(**settings)
    results = os.fdopen(os.dup(1), "w") if jax.process_index() == 0 else open(os.devnull, "w")  # noqa: SIM115
    os.dup2(2, 1)  # the library behind the CPU's collectives announces itself on stdout
    try:
        with results, contextlib.redirect_stdout(NamedStdout(results)):
            yield jax.process_index() == 0
            sys.stdout.flush()
    except BrokenPipeError:
        os._exit(141)
    except (ValueError, OSError, jax.errors.JaxRuntimeError, KeyboardInterrupt) as error:
        # A normal exit would wait for the others, which may be dead, or waiting for this one.
        lost = "Gloo" in str(error) or isinstance(error, jax.errors.JaxRuntimeError)
        cause = first_line(error)
        if os.environ.get("JSPEC_TRACEBACK"):
            traceback.print_exc()
        report(f"the devices failed, or another process has ended ({cause})" if lost else cause or "interrupted")
        sys.stderr.flush()
        os._exit(1 if lost else 2 if cause else 130)
