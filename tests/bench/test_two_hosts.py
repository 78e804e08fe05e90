"""The two-host benchmark says why it cannot run, and where it can, its hosts are joined as it claims."""

import os
import shutil
import sys

import pytest

from benchmarks import hosts, two_hosts

HOST = """
import socket, sys, time
from benchmarks import hosts

address, size = (hosts.ADDRESSES[0], 7000), 200_000
assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
if sys.argv[1] == "0":
    server = socket.create_server(address)
    server.settimeout(60)
    peer, start = server.accept()[0], time.monotonic()
    peer.sendall(b"!")
    assert len(peer.makefile("rb").read()) == size
    assert time.monotonic() - start > 0.9 * (size - 32_768) / 500_000
    assert size < hosts.link_bytes()[0] < 2 * size
else:
    for _ in range(600):
        if (peer := socket.socket()).connect_ex(address) == 0:
            break
        time.sleep(0.1)
    peer.recv(1)
    peer.sendall(bytes(size))
"""


def run(command):
    try:
        return hosts.run(4, command)
    except hosts.Unavailable as reason:
        pytest.skip(str(reason))


def test_the_link_is_throttled_and_counted():
    assert run(lambda host: [sys.executable, "-c", HOST, str(host)])


def test_one_hosts_failure_ends_the_other():
    assert not run(lambda host: ["sleep", "600"] if host else ["false"])


@pytest.mark.parametrize(("user", "reason"), [(1000, "needs Linux and root"), (0, "install iproute2")])
def test_says_why_it_cannot_run(user, reason, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    two_hosts.main([])
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(("options", "message"), [("gpt", "choose from gpt_dp"), ("--megabits 0", "give 1 to")])
def test_refuses_bad_options(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        two_hosts.main(options.split())
    assert message in capsys.readouterr().err
