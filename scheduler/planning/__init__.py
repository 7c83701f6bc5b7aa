"""From a program and its sizes to a plan: order, arena offsets, dispatches and barriers. No device is used."""
