"""Tables of instructions, and the rules that lower a primitive for a target."""
