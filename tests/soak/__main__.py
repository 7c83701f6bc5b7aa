"""`./dev soak [RUNS [NAME…]]`. Each soak has a process of its own, so that its memory is its own."""

import logging
import subprocess
import sys
from importlib import import_module

from tests.soak.trial import Trial

RUNS_FOR_AN_ANSWER = {"runs": 1, "states": 20, "modules": 10, "chats": 100, "served_chats": 100}


def soak(runs, name):
    logging.getLogger("lahar").setLevel(logging.ERROR)  # Some of the models cannot be batched, and say so.
    import_module(f"tests.soak.{name}").soak(trial := Trial(runs // RUNS_FOR_AN_ANSWER[name]))
    print(f"{name}: {dict(trial.counts)}")
    for what, quarters in trial.highs().items():
        print(f"  {what}, the most in each quarter: {quarters}")
    return f"not flat: {', '.join(trial.growing())}" if trial.growing() else 0


runs, *names = sys.argv[1:] or ["200000"]
if len(names) == 1:
    sys.exit(soak(int(runs), *names))
statuses = [subprocess.call([sys.executable, "-m", __package__, runs, name]) for name in names or RUNS_FOR_AN_ANSWER]
sys.exit(any(statuses))
