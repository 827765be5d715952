import sys
import textwrap
from typing import Any

import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import print_json, width
from hpcjobs.doctor.examination import examine
from hpcjobs.spec.options import OF_A_SWEEP
from hpcjobs.words import plain

_NOT_FOR_A_CHECK = ["name", "at_once", "strategy", "seed", "deterministic", "mail"]
_NOT_FOR_A_CHECK += ["checkpoint_every", "hang_timeout", "restart_args", *OF_A_SWEEP]


@click.command()
@flags.setting_flags(leave_out=_NOT_FOR_A_CHECK)
@click.option("--local", is_flag=True, help="Check this machine instead of the cluster.")
@click.option("--no-job", is_flag=True, help="Only check the login node's side.")
@click.option(
    "--timeout", default="30m", metavar="TIME", callback=flags.seconds, help="Wait for the job this long. Default: 30m."
)
@click.option("--json", "as_json", is_flag=True, help="Print a list of checks as JSON, and nothing else.")
def doctor(
    assignments: tuple[str, ...], local: bool, no_job: bool, timeout: float, as_json: bool, **settings: Any
) -> None:
    """Check the login node's side, and then send a short job to two nodes.

    It checks their interpreter, the shared folder, devices, an all-reduce, scratch speed, signals, and the
    way to the next job. It trains, stops, resumes and compares, on GPUs where the partition has them, and
    ends with a verdict that you can paste into a report.

    \b
      hpcjobs doctor
      hpcjobs doctor --partition gpu --gpus 4
    """
    checks = []
    for check in examine(
        flags.given(settings), assignments, local, None if no_job else timeout, lambda text: click.echo(text, err=True)
    ):
        checks.append(check)
        for lead, text in (
            (f"{check.result.upper() if check.fix else 'ok':5} {check.name}", check.found),
            ("", check.fix),
        ):
            if text and not as_json:
                click.echo(
                    textwrap.fill(
                        plain(text),
                        width(),
                        initial_indent=f"{lead:21}",
                        subsequent_indent=" " * 21,
                        break_on_hyphens=False,
                        break_long_words=False,
                    )
                )
    if as_json:
        print_json([check._asdict() for check in checks])
    sys.exit(int(any(check.result == "fail" for check in checks)))
