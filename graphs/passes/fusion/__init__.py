"""Groups values into steps, each of which becomes one kernel."""
