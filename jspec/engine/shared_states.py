"""Keeps a drafter's shared state on the devices from step to step, and names each row's salt to it."""

import hashlib
from collections import abc

import jax
import numpy as np
from jaxtyping import Array

from jspec.decoding.needs import ISOLATED, NO_SALT
from jspec.engine.sequence import Sequence
from jspec.parallel import hosts

Leaves = list[Array]  # each has a first axis of shards, since every shard of the rows learns for itself


class SharedStates:
    """One state lasts as long as the engine.

    Where a draft can change a seed's text, work that begins with a seeded call gets a passing state instead. That starts
    afresh, and serves until the engine is idle. The two change places only then, when no row's memory refers to either.
    """

    def __init__(self, start: abc.Callable[[], Leaves]) -> None:
        self._start = start
        self._lasting: Leaves | None = None
        self._passing: Leaves | None = None
        self._is_passing = False
        self._is_idle = True
        self._first_private = 0
        # With a secret in the digest, nobody can tell whose text has pushed an entry of their own out of a table.
        self._secret = hosts.agree(np.random.SeedSequence().generate_state(8)).tobytes()

    def restart(self) -> None:
        """Is called when work arrives and there was none."""
        self._is_idle = True

    def admit(self, sequences: abc.Sequence[Sequence]) -> None:
        """Sets the `salt_digest` of sequences that are about to get rows."""
        if self._is_idle:
            self._is_passing = any(sequence.starts_afresh for sequence in sequences)
            private = (int.from_bytes(sequence.salt) for sequence in sequences if sequence.private)
            self._first_private = min(private, default=0)
            self._passing = None
            self._is_idle = False
        for sequence in sequences:
            sequence.salt_digest = self._digest(sequence)

    def current(self) -> Leaves:
        """For a program to consume. What it returns goes to `keep`."""
        leaves = self._passing if self._is_passing else self._lasting
        return self._start() if leaves is None else leaves

    def keep(self, leaves: Leaves) -> None:
        if self._is_passing:
            self._passing = leaves
        else:
            self._lasting = leaves

    def drop_broken(self) -> None:
        """A step that failed has consumed its state. All processes drop theirs together, so that they draft alike."""
        if hosts.anywhere(_is_broken(self._lasting)):
            self._lasting = None
        if hosts.anywhere(_is_broken(self._passing)):
            self._passing = None

    def to_save(self) -> Leaves:
        """The lasting state, unless there have only been passing ones."""
        self.drop_broken()
        return self._lasting or self._passing or self._start()

    def _digest(self, sequence: Sequence) -> tuple[int, int]:
        if sequence.whole_drafts:
            return ISOLATED
        salt = sequence.salt if sequence.drafter_salt is None else sequence.drafter_salt
        if not salt:
            return NO_SALT
        secret = self._secret
        if self._is_passing:  # the same call must meet the same collisions in a table, whenever it is made
            secret = b""
            if sequence.private and sequence.drafter_salt is None:
                salt = (int.from_bytes(salt) - self._first_private).to_bytes(8, signed=True)
        digest = hashlib.blake2b(salt, digest_size=8, key=secret).digest()
        return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


def _is_broken(leaves: Leaves | None) -> bool:
    if leaves is None:
        return False
    if any(leaf.is_deleted() for leaf in leaves):
        return True
    try:
        jax.block_until_ready(leaves)
    except jax.errors.JaxRuntimeError:
        return True
    return False
