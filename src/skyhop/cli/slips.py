"""Command lines that parse, or nearly, but are not what was meant."""

from __future__ import annotations

import os
from collections.abc import Sequence

import click

from skyhop.client.notices import warn
from skyhop.spec.errors import InvalidClusterNameError

# What a number in a cluster's place was meant as, by command.
_NUMBER_ADVICE = {
    "autostop": "For idle minutes, write: -i {0}",
    **dict.fromkeys(
        ("cancel", "stop", "down"),
        "To end a job: skyhop cancel CLUSTER {0}, or for a managed job: skyhop jobs cancel {0}",
    ),
    "logs": "For a job: skyhop logs CLUSTER {0}, or for a managed job: skyhop jobs logs {0}",
}


def refuse_numbers(
    ctx: click.Context, _: click.Parameter, given: str | tuple[str, ...] | None
) -> str | tuple[str, ...] | None:
    """Before anything is done, or `down dev 2` would remove dev and only then find that 2 is no cluster."""
    advice = None if ctx.resilient_parsing else _NUMBER_ADVICE.get(ctx.command.name or "")
    for name in (given,) if isinstance(given, str) else given or ():
        if advice and name.isdecimal():
            raise InvalidClusterNameError(
                f"{name} is a number, not a cluster's name, so nothing was done. {advice.format(name)}"
            )
    return given


class TakesCommand(click.Command):
    """One whose last words may be the user's own command, with flags of its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            advice = "If it belongs to your own command, put `--` before that command."
            raise click.UsageError(f"{error.format_message()} {advice}", ctx) from None


def is_yaml_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and os.path.isfile(word)


def warn_of_cluster_as_command(words: Sequence[str]) -> None:
    """`exec` takes the cluster first, so people try that with `launch`. It could be meant: only warn."""
    if len(words) == 2 and is_yaml_file(words[1]):
        from shutil import which

        if not which(words[0]):
            warn(
                f"`{' '.join(words)}` is run as a command. To launch that file on the cluster {words[0]}: "
                f"skyhop launch -c {' '.join(words)}"
            )
