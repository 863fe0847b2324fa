"""Starts `launched.py` with the real launcher, which listens on every interface, where loopback is the only one."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.workers.namespaces import ip, refuse_unless_isolated

refuse_unless_isolated()
ip("link set lo up")
os.chdir(sys.argv[1])
launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
command = [*launcher, "--master-port=23456", Path(__file__).with_name("launched.py"), *sys.argv[2:]]
printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
print(json.dumps({"printed": printed, "ranks": json.loads(Path("seen.json").read_text())}))
