"""Whether data-parallel ranks really get different data. A stream that nothing splits gives all of them the same."""

from hpcjobs.training.session.session import Session


def count_shares(session: Session, fingerprint: object, at_most: int | None = None) -> int:
    """Return, on rank 0, among how many ranks the data is divided. Every rank must call this at the same point.

    `fingerprint` stands for this rank's batch; None is like no other. Ranks that split a layer between them count as
    one. `at_most` is their number, where the session does not know of them.
    """
    gathered = session.group.gather((session.seeds().rank, fingerprint))
    by_data_rank = dict(gathered)
    expected = min(len(by_data_rank), at_most or len(by_data_rank))
    distinct = len({number if each is None else each for number, each in by_data_rank.items()})
    if not gathered or 2 * distinct > expected:  # a few may be equal by chance
        return max(expected, 1)
    which = "the same batches" if distinct == 1 else f"the same batches in groups, with only {distinct} different ones"
    session.rank.notice(
        f"The {expected} data-parallel ranks get {which}, so they repeat each other's work and the batch is no larger "
        "for them. Give each rank its share of the data (a DistributedSampler, WebDataset's split_by_node, "
        "hpcjobs.data.shards, or a seed for each rank), or use fewer GPUs."
    )
    return distinct
