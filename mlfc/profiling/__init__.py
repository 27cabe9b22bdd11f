"""Times each kernel of a module on this machine, and sets it against the machine's peak."""
