"""What one process leaves on disk for the next, and how files, arrays and graphs are recognised there."""
