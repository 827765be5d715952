import click

from hpcjobs.cli import flags
from hpcjobs.control.node_shell import enter
from hpcjobs.runs import index
from hpcjobs.status.observe import observe


@click.command()
@flags.run
@click.argument("command", nargs=-1, metavar="[-- COMMAND]")
@click.option("--node", default="0", metavar="N", help="The node's number in the run, from 0, or its name. Default: 0.")
def shell(run: str, command: tuple[str, ...], node: str) -> None:
    """Open a shell on a node of a running run, or run one command there.

    It has the job's GPUs, set-up and variables, and starts in the script's working directory.

    \b
      hpcjobs shell last
      hpcjobs shell last --node 1 -- nvidia-smi
    """
    [status] = observe([index.find(run)])
    enter(status, node, command)
