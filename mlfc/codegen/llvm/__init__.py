"""The `llvm` back end: functions are printed as LLVM text, and llvmlite makes objects of it."""
