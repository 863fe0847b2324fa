"""A Ray cluster of two nodes with one CPU each, in two network namespaces that a virtual cable joins."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.workers.namespaces import ip, refuse_unless_isolated
from tests.workers.watching import all_end

HEAD, OTHER = "192.0.2.1", "192.0.2.2"

refuse_unless_isolated()
holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE)
holder.stdout.readline()
there = ["nsenter", "--net", "--target", str(holder.pid)]
ip(f"link add name near type veth peer name far netns {holder.pid}")
for inside, end, address in (((), "near", HEAD), (there, "far", OTHER)):
    for words in ("link set lo up", f"address add {address}/24 dev {end}", f"link set {end} up"):
        ip(words, inside)
    assert "default" not in ip("route", inside)

# With statistics off, a head still reports that they are, and without this file it asks which cloud it is on.
Path.home().joinpath("ray_bootstrap_config.yaml").write_text("{}")
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="file:///dev/null")
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", "--num-cpus=1"]
start += ["--num-gpus=0", "--object-store-memory=100000000"]
head = ["--head", f"--node-ip-address={HEAD}", "--port=6379", "--include-dashboard=false"]
subprocess.run([*start, *head], check=True, stdout=sys.stderr)
subprocess.run([*there, *start, f"--node-ip-address={OTHER}", f"--address={HEAD}:6379"], check=True, stdout=sys.stderr)

driver = [sys.executable, Path(__file__).with_name("ray_driver.py"), f"{HEAD}:6379", *sys.argv[1:]]
with subprocess.Popen(driver, stdout=subprocess.PIPE) as process:
    seen = json.loads(next(line for line in process.stdout if line.startswith(b"{")))
    process.send_signal(signal.SIGKILL)
killed = time.monotonic()
all_end(seen["last pids"], seconds=60)
print(json.dumps(seen | {"seconds to end after the parent": time.monotonic() - killed}))
