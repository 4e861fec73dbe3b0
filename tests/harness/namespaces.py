"""Hosts as network namespaces on a private bridge. Needs root and iproute2."""

import functools
import secrets
import shutil
import subprocess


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


class Network:
    def __init__(self, hosts, mbit_per_s=None):
        tag = f"flodl{secrets.token_hex(3)}"
        self._switch = f"{tag}-switch"
        self._names = [f"{tag}-{host}" for host in range(hosts)]
        self._rate = mbit_per_s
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
            if self._rate:
                shape = f"root tbf rate {self._rate}mbit burst 256kb latency 50ms"
                _run(f"tc -n {name} qdisc add dev eth0 {shape}")
                _run(f"tc -n {switch} qdisc add dev port{host} {shape}")

    def on(self, host):
        """What to put before a command to run it on this host."""
        return ["ip", "netns", "exec", self._names[host]]

    def plug(self, host, plugged):
        """An unplugged host's packets vanish, and neither end is told."""
        _run(f"ip -n {self._switch} link set port{host} {'master br0' if plugged else 'nomaster'}")

    def __exit__(self, *_):
        for name in (*self._names, self._switch):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
