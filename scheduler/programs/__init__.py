"""Programs as runs know them, and how they are built or else read from disk, with their plans."""
