"""Reads what a command wrote to its standard error."""

import re

PROGRESS = re.compile(r"\[\d+:\d\d:\d\d\] ")


def messages(stderr):
    """Every line but those of progress, whose number depends on the machine's speed."""
    return [line for line in stderr.splitlines() if not PROGRESS.match(line)]
