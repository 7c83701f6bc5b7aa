"""The graph that users hold, and the ways to build and edit one."""
