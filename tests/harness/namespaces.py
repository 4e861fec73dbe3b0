"""Hosts as network namespaces on a private bridge. Needs root and iproute2."""

import contextlib
import functools
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness.processes import Process


def _run(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@functools.cache
def can_unshare(*flags):
    found = shutil.which("unshare")
    return (
        bool(found) and not subprocess.run([found, *flags, "true"], capture_output=True).returncode
    )


def namespaces_work():
    return bool(shutil.which("ip") and shutil.which("tc")) and can_unshare("--net", "--mount")


def delay_works():
    return namespaces_work() and Path("/dev/net/tun").exists()


class Network:
    def __init__(self, hosts, mbit_per_s=None, round_trip_ms=0, burst_kib=256):
        """One rate for all links, or a list. The last host is `round_trip_ms` from the rest."""
        tag = f"flodl{secrets.token_hex(3)}"
        self._switch = f"{tag}-switch"
        self._names = [f"{tag}-{host}" for host in range(hosts)]
        self._rates = mbit_per_s if isinstance(mbit_per_s, list) else [mbit_per_s] * hosts
        self._round_trip_ms = round_trip_ms
        self._burst_kib = burst_kib
        self._stack = contextlib.ExitStack()
        self.addresses = [f"10.213.0.{host + 1}" for host in range(hosts)]

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        switch = self._switch
        _run(f"ip netns add {switch}")
        _run(f"ip -n {switch} link add br0 up type bridge")
        for host, name in enumerate(self._names):
            _run(f"ip netns add {name}")
            _run(f"ip -n {switch} link add port{host} type veth peer name eth0 netns {name}")
            _run(f"ip -n {switch} link set port{host} master br0 up")
            _run(f"ip -n {name} address add {self.addresses[host]}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
            if rate := self._rates[host]:
                queue = round(rate * 1e6 / 8 * 0.05) + (256 << 10)  # 50 ms, and the usual burst
                shape = f"root tbf rate {rate}mbit burst {self._burst_kib}kb limit {queue}"
                _run(f"tc -n {name} qdisc add dev eth0 {shape}")
                _run(f"tc -n {switch} qdisc add dev port{host} {shape}")
        if self._round_trip_ms:
            self._delay(f"port{len(self._names) - 1}")

    def _delay(self, port):
        switch = self._switch
        _run(f"ip -n {switch} link add br1 up type bridge")
        _run(f"ip -n {switch} link set {port} master br1")
        for tap, bridge in (("near", "br1"), ("far", "br0")):
            _run(f"ip -n {switch} tuntap add {tap} mode tap")
            _run(f"ip -n {switch} link set {tap} master {bridge} txqueuelen 10000 up")
        line = [
            sys.executable,
            "-m",
            "tests.harness.delay_line",
            "near",
            "far",
            self._round_trip_ms / 2e3,
        ]
        process = self._stack.enter_context(Process(["ip", "netns", "exec", switch, *line]))
        process.wait_for_text("attached")

    def on(self, host):
        """What to put before a command to run it on this host."""
        return ["ip", "netns", "exec", self._names[host]]

    def plug(self, host, plugged):
        """An unplugged host's packets vanish, and neither end is told."""
        _run(f"ip -n {self._switch} link set port{host} {'master br0' if plugged else 'nomaster'}")

    def change_address(self, host):
        """As a new DHCP lease does. Connections from the old address go dead."""
        name, self.addresses[host] = self._names[host], f"10.213.0.{host + 101}"
        _run(f"ip -n {name} -4 address flush dev eth0")
        _run(f"ip -n {name} address add {self.addresses[host]}/24 dev eth0")

    def add_interface(self, host, interface, address):
        """One that leads nowhere."""
        name = self._names[host]
        _run(f"ip -n {name} link add {interface} up type veth peer name to-{interface}")
        _run(f"ip -n {name} link set to-{interface} up")
        _run(f"ip -n {name} address add {address}/32 dev {interface}")

    def behind_nat(self, host):
        """Makes this host a home's router, and returns `on` for a machine in that home."""
        router = self._names[host]
        self._names.append(inside := f"{router}-inside")
        _run(f"ip netns add {inside}")
        _run(f"ip -n {router} link add lan up type veth peer name eth0 netns {inside}")
        _run(f"ip -n {router} address add 10.213.1.1/24 dev lan")
        _run(f"ip -n {inside} address add 10.213.1.2/24 dev eth0")
        for interface in ("lo", "eth0"):
            _run(f"ip -n {inside} link set {interface} up")
        _run(f"ip -n {inside} route add default via 10.213.1.1")
        rule = "chain out { type nat hook postrouting priority 100; oif eth0 masquerade; }"
        script = f"echo 1 >/proc/sys/net/ipv4/ip_forward && nft 'table ip nat {{ {rule}; }}'"
        subprocess.run([*self.on(host), "sh", "-c", script], check=True)
        return self.on(-1)

    def __exit__(self, *_):
        self._stack.close()
        for name in (*self._names, self._switch):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
