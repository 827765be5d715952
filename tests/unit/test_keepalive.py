"""Both ends of the connection by which supervisor and launchers know of each other's death."""

import json
import math
import socket
import struct

import psutil
import pytest

from hpcjobs.launcher.pipe import Keepalive
from hpcjobs.node.protocol import KEEPALIVE_VARIABLE
from hpcjobs.supervisor.keepalive import KeepaliveServer
from support.user import until


@pytest.fixture
def server():
    started = KeepaliveServer(launchers=2, seconds=1, allocation="7-0")
    yield started
    started.close()


@pytest.fixture
def connect(server, monkeypatch):
    def launcher(number, token=None):
        settings = server.env[KEEPALIVE_VARIABLE]
        monkeypatch.setenv(KEEPALIVE_VARIABLE, settings.replace(server._token, token or server._token))
        monkeypatch.setenv("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1")
        return Keepalive(number)

    return launcher


def polled(server, condition):
    until(lambda: server.poll() or condition(), "the server to notice", timeout=20)


def test_only_a_launcher_of_the_job_can_tell_of_its_exit(server, connect):
    connect(0, token="of-another-job").close()
    connect(1).close()
    polled(server, lambda: server.closed)
    assert server.closed == {1} and not server.unreachable


def test_a_node_whose_connection_fails_is_unreachable_until_it_connects_again(server, connect):
    launcher = connect(0)
    polled(server, lambda: server._named)
    launcher._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    launcher.close()
    polled(server, lambda: server.unreachable)
    again = connect(0)
    polled(server, lambda: not server.unreachable)
    assert not server.closed and not again.is_broken()


def test_a_launcher_that_has_lost_its_supervisor_waits_while_its_ranks_train(server, connect):
    launcher = connect(0)
    polled(server, lambda: server._named)
    assert not launcher.is_lost(math.inf, job_is_ending=True)
    server.close()
    until(lambda: launcher.is_lost(math.inf, job_is_ending=False), "the launcher to notice", timeout=20)
    assert not launcher.is_lost(0, job_is_ending=False)


def test_once_all_have_connected_it_listens_only_on_the_address_that_they_use(server, connect):
    launchers = [connect(0), connect(1)]
    polled(server, lambda: len(server._named) == 2)
    port = json.loads(server.env[KEEPALIVE_VARIABLE])["port"]
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert [each.ip.removeprefix("::ffff:") for each in listening if each.port == port] == ["127.0.0.1"]
    launchers[0]._connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    launchers[0].close()
    polled(server, lambda: server.unreachable)
    again = connect(0)
    polled(server, lambda: not server.unreachable)
    assert not again.is_broken() and not launchers[1].is_broken()
