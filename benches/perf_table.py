"""Runs the perf programs and reads their tables, for the scripts in this folder."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path


def command(folder: Path, op: str, ranks: int, flags: str) -> list[str]:
    launch = [str(folder / "ccl"), "run", "-n", str(ranks), "--"]
    return [*launch, str(folder / f"{op}_perf"), "--device", "host", *flags.split()]


def run(words: Sequence[object], variables: Mapping[str, str] | None = None) -> str:
    """Returns what the command printed, both streams together, or ends this program."""
    text = [str(word) for word in words]
    env = {**os.environ, **(variables or {})}
    try:
        done = subprocess.run(text, env=env, capture_output=True, text=True, timeout=900)
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {' '.join(text)}")
    return done.stdout + done.stderr


def times(table: str) -> dict[int, float]:
    """Each size's out-of-place time, in microseconds."""
    rows = (line.split() for line in table.splitlines() if line.strip()[:1].isdigit())
    return {int(row[0]): float(row[5]) for row in rows}
