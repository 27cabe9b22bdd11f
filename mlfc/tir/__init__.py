"""The tensor IR: expressions, stages, schedules, loop functions and the passes over them."""
