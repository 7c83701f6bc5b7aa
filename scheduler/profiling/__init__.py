"""Where the time and the memory of one run went."""
