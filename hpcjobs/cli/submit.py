from typing import Any

import click

from hpcjobs.cli import flags
from hpcjobs.control.plan import Plan, plan, scripts_to_queue
from hpcjobs.runs import index


class _Submit(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """With --from there is no TARGET, so all that follows `--` is the script's."""
        for_script = tuple(args[args.index("--") + 1 :]) if "--" in args else ()
        rest = super().parse_args(ctx, args)
        given = ctx.params
        if given["from_run"] is None or ctx.resilient_parsing:
            return rest
        if (*([] if given["target"] is None else [given["target"]]), *given["script_args"]) != for_script:
            raise click.UsageError("--from takes the script from RUN. Further arguments for it go after `--`.", ctx)
        given.update(target=None, script_args=for_script)
        return rest


@click.command(cls=_Submit)
@flags.setting_flags()
@flags.sweeps
@click.option("--array", metavar="TASKS", help="For a batch file: a run for each task, as in 0-9 or 1-100%4.")
@click.option("--after", multiple=True, metavar="RUN", shell_complete=flags.run_names, help="Start once it completes.")
@click.option(
    "--from",
    "from_run",
    metavar="RUN",
    shell_complete=flags.run_names,
    help="Instead of a TARGET: take RUN's code, settings, seed and arguments.",
)
@click.option("--continue", "continues", is_flag=True, help="With --from: go on from RUN's last checkpoint.")
@click.option("--current-code", is_flag=True, help="With --from: take a new snapshot of the code.")
@flags.target_and_script_args(required=False)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and create nothing.")
@flags.after_queueing
def submit(
    target: str | None,
    script_args: tuple[str, ...],
    assignments: tuple[str, ...],
    sweeps: tuple[str, ...],
    samples: int | None,
    after: tuple[str, ...],
    from_run: str | None,
    continues: bool,
    current_code: bool,
    local: bool,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Start a run. TARGET is a script, a batch file, a launcher, a job.yaml, a template, or an installed command.

    \b
      hpcjobs submit onset --nodes 2 --gpus 4 --set data=/data/seismic
      hpcjobs submit train.py --gpus 4 --time 12h -- --lr 3e-4
      hpcjobs submit job.sbatch
      hpcjobs submit torchrun -- --nproc-per-node 4 train.py --lr 3e-4
      hpcjobs submit chemprop --gpus 1 -- train --data-path molecules.csv
      hpcjobs submit train.py --sweep lr=1e-3,1e-4 --sweep gpus=1,2 --at-once 2
      hpcjobs submit --from last --continue -- --epochs 20
    """
    if dry_run and as_json:
        raise click.UsageError("--dry-run prints a script, not runs; leave out --json.")
    if from_run is not None and (sweeps or samples is not None or settings["array"]):
        raise click.UsageError("--from makes one run; leave out --sweep, and submit once for each value.")
    if from_run is None and (continues or current_code):
        raise click.UsageError("--continue and --current-code need --from RUN.")
    given = flags.given(settings)

    def make_plans() -> list[Plan]:
        if from_run is not None:
            from hpcjobs.control.adopt import own_runs
            from hpcjobs.control.rerun import plan_rerun

            if not dry_run:
                own_runs(from_run)
            how = {"continues": continues, "current_code": current_code, "local": local}
            plans = [plan_rerun(index.find(from_run).folder, given, assignments, script_args, after=after, **how)]
        elif target is None:
            raise click.UsageError("Name a script, a job file or a template, or give --from RUN.")
        else:
            plans = plan(
                target, given, assignments, script_args, local=local, sweeps=sweeps, samples=samples, after=after
            )
        for note in dict.fromkeys(note for planned in plans for note in planned.notes):
            click.echo(f"Note: {note}", err=True)
        return plans

    if dry_run:
        click.echo("\n".join(scripts_to_queue(make_plans())).encode(errors="surrogateescape"), nl=False)
        return
    from hpcjobs.cli.output import report_queued
    from hpcjobs.control import submission
    from hpcjobs.remote.cluster import submit_once

    entries = submit_once(lambda: submission.submit(make_plans()))
    report_queued(entries, entries, "Submitted", wait=wait, follow=follow, as_json=as_json)
