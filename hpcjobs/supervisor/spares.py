"""Which nodes train, which stand by, and which have been given up."""

import threading
from collections.abc import Callable, Sequence

from hpcjobs.runs.event_types import NodeGivenUp, NodeReleased, NodeReplaced
from hpcjobs.runs.events import EventWriter
from hpcjobs.schedulers.base import Allocation


class Nodes:
    def __init__(self, allocation: Allocation, events: EventWriter, say: Callable[[str], None]) -> None:
        self._allocation, self._events, self._say = allocation, events, say
        count = len(allocation.hosts) - allocation.spare_nodes
        self.training, self.spares = allocation.hosts[:count], allocation.hosts[count:]
        self._given_up: set[str] = set()
        self._released: set[str] = set()
        self._lock = threading.RLock()  # spares are given up from threads
        self._threads: list[threading.Thread] = []

    def give_up(self, host: str, reason: str) -> None:
        """Record it at once: if its launcher is only cut off from us, it must not take us for dead."""
        with self._lock:
            if host in self._given_up or not self._allocation.has_queue:
                return
            self._given_up.add(host)
            self._allocation.leave_out(host)
            if was_spare := host in self.spares:
                self.spares = [spare for spare in self.spares if spare != host]
                self._say(f"the spare node {host} is given up: {reason}")
            key = self._allocation.key
            self._events.write(NodeGivenUp, host=host, reason=reason, was_spare=was_spare, allocation=key)

    def release(self, hosts: Sequence[str]) -> None:
        """Give nodes back to the scheduler. From then on, the job cannot be requeued."""
        with self._lock:
            for host in self._allocation.release([host for host in hosts if host not in self._released]):
                self._released.add(host)
                self._events.write(NodeReleased, host=host)

    def lose_spare(self, host: str, reason: str | None) -> None:
        """Without a reason, only its launcher is known to be gone. Training must not wait for the scheduler."""

        def check_and_release() -> None:
            if reason or not (self._allocation.job_state(False).cause or self._allocation.nodes_answer([host])):
                with self._lock:
                    if reason or host in self.spares:
                        self.give_up(host, reason or "it stopped answering")
                        self.release([host])

        if reason:
            self.give_up(host, reason)
        self._threads.append(threading.Thread(target=check_and_release, daemon=True))
        self._threads[-1].start()

    def check_spares(self) -> None:
        """Return once those that do not answer are given up. One such node would keep a whole step from starting."""
        for spare in self.spares:
            self.lose_spare(spare, None)
        while self._threads:
            self._threads.pop().join()

    def not_answering(self, hosts: Sequence[str]) -> list[str]:
        """Return those that cannot run a command. If they are more than spares could replace, return all."""
        found: list[str] = []
        groups = [list(hosts)]
        while groups:
            if self._allocation.nodes_answer(group := groups.pop()):
                continue
            if len(found) >= len(self.spares):
                return list(hosts)
            if group[1:]:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
            else:
                found += group
        return found

    def replace(self, hosts: Sequence[str], reason: str, attempt: int) -> bool:
        """Put spares in these nodes' places; return whether there were enough."""
        with self._lock:
            if len(hosts) > len(self.spares):
                return False
            for host in hosts:
                self.give_up(host, reason)
                spare, *self.spares = self.spares
                self.training = [spare if each == host else each for each in self.training]
                self._say(f"the spare node {spare} takes the place of {host}")
                self._events.write(NodeReplaced, attempt=attempt, host=host, spare=spare)
            return True
