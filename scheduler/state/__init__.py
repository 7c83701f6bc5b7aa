"""State: outputs that become the next run's inputs, kept on the device."""
