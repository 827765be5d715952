"""Why Slurm keeps a job waiting, in plain words, and what to do about it."""

import re
from typing import NamedTuple


class Reason(NamedTuple):
    pattern: str
    meaning: str
    next_step: str


_WAIT = "Wait. A shorter --time often starts sooner, and the run goes on over several allocations."
_SMALLER = (
    "It will not start as it is. Cancel it, and resume it with a smaller request, or another --partition or --qos."
)
_SHORTER = "It will not start as it is. Cancel it, and resume it with a shorter --time, or another --qos."
_ASK = "Ask the help desk, or cancel it and resume it with another --partition."
_OWN_JOBS = "Wait for your other jobs to end, or cancel some. `sacctmgr show qos` lists the limits."

# The first that matches counts.
_REASONS = [
    Reason("Priority", "jobs of higher priority are ahead of it", _WAIT),
    Reason("Resources", "it is next in line, and waits for nodes to come free", _WAIT),
    Reason("BeginTime", "Slurm holds it back for a while, as after a requeue", "Wait; it starts by itself."),
    Reason("SchedDefer", "Slurm has yet to look at it", "Wait a moment."),
    Reason("Constraints|MaxPoweredUpNodes", "the kind of nodes that it needs is not to be had just now", _WAIT),
    Reason("Cleaning|Prolog", "its nodes are being made ready", "Wait a few minutes."),
    Reason("DependencyNeverSatisfied", "a job that it depends on has failed", "Cancel it, and resume it."),
    Reason("Dependency", "it waits for another job to end", "Wait."),
    Reason("JobHeldUser", "you have put it on hold", "Release it with `scontrol release {job}`."),
    Reason("JobHeldAdmin", "an administrator has put it on hold", "Ask the help desk."),
    Reason(
        "job.requeued.in.held.state",
        "someone has requeued it and put it on hold",
        "Release it with `scontrol release {job}`.",
    ),
    Reason(
        "JobHoldMaxRequeue|.*requeued.*held.*",
        "Slurm holds it after a failed launch, or too many requeues",
        "Release it with `scontrol release {job}`.",
    ),
    Reason(
        ".*[Rr]eserved.for.maintenance.*",
        "it could not end before the next maintenance",
        "Cancel it and resume it with a --time that ends before then; `scontrol show reservation` has the date.",
    ),
    Reason("ReqNodeNotAvail.*|NodeDown|Nodes required.*", "the nodes that it needs are down, drained or taken", _WAIT),
    Reason("Reservation.*", "its reservation has not begun, or is full", "See `scontrol show reservation`."),
    Reason("Licenses", "it waits for a license, which often stands for a file system", "Wait."),
    Reason("Partition(Down|Inactive)", "its partition is closed", _ASK),
    Reason("PartitionTimeLimit|.*MaxWall.*", "its time is over the limit of its partition, QOS or account", _SHORTER),
    Reason("PartitionNodeLimit|MaxMemPerLimit", "its partition does not allow so large a job", _SMALLER),
    Reason("PartitionConfig", "its partition is closed to its account or QOS, or has no such nodes", _SMALLER),
    Reason("BadConstraints", "no nodes have all that it asks for", _SMALLER),
    Reason("Invalid(Account|QOS)|.*NotAllowed|AccountingPolicy", "its account or QOS is not allowed there", _ASK),
    Reason("QOSMin.*", "it asks for less than its QOS demands", "Cancel it; resume with more, or another --qos."),
    Reason(".*Max.*Per(Job|Node).*", "it is larger than its QOS or account allows for one job", _SMALLER),
    Reason(".*Run(Minutes|Mins).*", "your group's running jobs have booked all the time that it may", _WAIT),
    Reason(
        ".*(Grp.*Min(ute)?s|GrpWall).*",
        "what is left of your project's allocation would not cover its whole time limit",
        "Cancel it, and resume it with a shorter --time. If nothing is left, ask the help desk.",
    ),
    Reason("QOSUsageThreshold", "your project has used more than its share for this QOS", _ASK),
    Reason("(Assoc|QOS)Grp.*|Max.*PerAccount.*", "your group is using all that it may at once", _WAIT),
    Reason("(Assoc|QOS).*(Max|Limit).*|JobArrayTaskLimit", "you are using all that you may at once", _OWN_JOBS),
]


def explain(reason: str) -> Reason:
    if not reason:
        return Reason("", "Slurm has yet to look at it", "Wait a moment.")
    known = next((each for each in _REASONS if re.fullmatch(each.pattern, reason)), None)
    return known or Reason("", "Slurm gives a reason that hpcjobs does not know", "Look it up in `man squeue`.")
