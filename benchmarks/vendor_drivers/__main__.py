import os
import sys

from benchmarks.timing import Unavailable
from benchmarks.vendor_drivers import GPUS, under

if len(sys.argv) < 3 or sys.argv[1] not in GPUS:
    sys.exit(f"usage: python -m benchmarks.vendor_drivers GPU PROGRAM [ARGS], where GPU is one of {', '.join(GPUS)}")
try:
    command, environment = under(*sys.argv[1:])
except Unavailable as reason:
    sys.exit(str(reason))
os.execve(command[0], command, environment)
