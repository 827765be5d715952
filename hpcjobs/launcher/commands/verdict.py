"""Whether a shell that has exited has completed the run. It goes on after a failure, and then often exits with 0."""

from hpcjobs.runs.commands import CommandRecord, line_of
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files.keeping import written_by

NEVER_FIRED = (
    "No Python of this job came to hpcjobs, so nothing can be resumed, and after an interruption {name} runs again "
    "from the top. That needs Python 3.10 or later, with a script or -m, on the job's own nodes, and without -I, -E, "
    "`env -i`, ssh or a container that hides PYTHONPATH."
)


def why_unfinished(run: RunFolder, record: CommandRecord, attempt: int, name: str, status: int) -> str | None:
    commands, trainings = record.commands, record.trainings
    endings = [row for row in record.rows("ended") if row["attempt"] == attempt]
    if replaced := [row for row in record.rows("never_the_same") if row["attempt"] == attempt]:
        line = line_of(commands[replaced[0]["never_the_same"]])
        return f"{line} has other arguments at each start, so it can never resume. Make them the same"
    programs = {commands[number]["program"] for number in trainings}
    for place, row in enumerate(endings):
        later, command = [each["ended"] for each in endings[place + 1 :] if not each["status"]], commands[row["ended"]]
        # As in `python check.py || python download.py`.
        is_an_answer = row["error"].startswith("exited") or not trainings.isdisjoint(later)
        if row["error"] and not (later and is_an_answer and command["program"] not in programs):
            return f"{line_of(command)} {row['error']}"
    if status:
        return f"{name} exited with status {status}"
    finished = [number for number in trainings if record.is_finished(number)]
    for number in record.left_out:
        # One with other arguments, such as the script's own for resuming, may have taken its place.
        if not any(written_by(run, number) & written_by(run, other) for other in finished if other > number):
            return (
                f"{name} ran to its end, but left out {line_of(commands[number])}, which was interrupted. Does it skip "
                "a training whose folder exists? Leave that to hpcjobs, which skips those that have finished"
            )
    return None
