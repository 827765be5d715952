"""Read what wandb has stored offline, as an upload would."""

from rig import OUT

from hpcjobs.runs.wandb import records


def stored():
    """Return each run's rows and other records, by its id, oldest run first."""
    runs = {}
    for path in sorted(OUT.glob("wandb/offline-run-*/*.wandb")):
        rows, others = runs.setdefault(path.stem, ({}, []))
        for record, _ in records.read(path):
            if (step := records.step_of(record)) is None:
                others.append(record)
            else:
                rows.setdefault(step, records.row_of(record))
    return [([rows[step] for step in sorted(rows)], others) for rows, others in runs.values()]
