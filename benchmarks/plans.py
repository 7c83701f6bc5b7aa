"""Watches the planner, for the benchmarks that count or time its plans."""

from contextlib import contextmanager
from unittest.mock import patch

from lahar.scheduler.planning.planner import Planner
from lahar.scheduler.programs.program_cache import ProgramCache


@contextmanager
def planning_with(plan):
    """Has `plan` stand in for `Planner.plan`. No plan is read from disk meanwhile, since that would go unseen."""
    with patch.object(Planner, "plan", plan), patch.object(ProgramCache, "plan", lambda *_: None):
        yield plan
