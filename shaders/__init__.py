"""From a step and a target to a SPIR-V kernel and its launches."""
