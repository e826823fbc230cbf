import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("bankml")  # for what a user should know, and that stops nothing


class BankmlError(Exception):
    """Base of every error that a user's input can cause."""


class KernelFaultError(BankmlError):
    """A user's kernel left its arrays, crashed or hung while it was tried under guards."""

    def __init__(self, subject: str, problem: str) -> None:
        super().__init__(subject, problem)
        self.subject, self.problem = subject, problem

    def __str__(self) -> str:
        return f"{self.subject} is not safe to run. {self.problem}"


class UnknownArchitectureError(BankmlError):
    """Its one argument is the cause alone, for a benchmark to quote."""

    def __str__(self) -> str:
        return f"{self.args[0]}; `bankml bench` can still measure its matmuls"


@contextmanager
def errors_as(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns an error of these kinds into "PROBLEM: what it said"."""
    try:
        yield
    except kinds as error:
        cause = error.__cause__ if isinstance(error, BankmlError) else error
        raise BankmlError(f"{problem}: {error}") from cause
