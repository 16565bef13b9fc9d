"""A private Ray stays on loopback. Both tests run in a network namespace with no route out."""

import re
import shutil
import subprocess
import sys

import pytest
from commands import Command

ISOLATED = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
can_isolate = all(map(shutil.which, ("unshare", "ip", "strace"))) and not subprocess.call([*ISOLATED, "true"])
pytestmark = pytest.mark.skipif(not can_isolate, reason="needs strace, ip and network namespaces")

pytestmark = pytest.mark.slow


def test_every_socket_is_on_loopback(models, tmp_path):
    trace = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmmsg", "-o", tmp_path / "trace")
    arguments = ("quantize", models("llama"), tmp_path / "out", "--method", "rtn")
    # An address in the environment must not be joined either.
    command = Command(*arguments, prefix=(*ISOLATED, *trace), RAY_ADDRESS="127.0.0.1:9")
    assert command.finish() == 0, command.stderr
    calls = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


def test_a_ray_that_was_imported_too_early_is_refused(models, tmp_path):
    code = "import sys, ray, rayquant; rayquant.quantize(*sys.argv[1:], method='rtn')"
    command = [*ISOLATED, "env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", sys.executable, "-c", code]
    finished = subprocess.run([*command, models("llama"), tmp_path / "out"], capture_output=True, text=True)
    assert "RayquantError: Ray was imported before" in finished.stderr
