"""The `c` back end: functions are printed as C99 that needs only libc and libm."""
