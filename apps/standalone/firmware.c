/* The digits model as firmware would use it: a `c` archive, and one pool that holds everything. */
#include <stdio.h>

#include "digit.h"
#include "tvmgen_digits.h"

static uint8_t pool[TVMGEN_DIGITS_WORKSPACE_SIZE]
    __attribute__((aligned(TVMGEN_DIGITS_WORKSPACE_ALIGNMENT)));

int main(void) {
  struct tvmgen_digits_workspace_pools pools = {pool};
  draw_digit(tvmgen_digits_map_inputs(&pools).image);
  if (tvmgen_digits_run(&pools)) return 1;
  printf("%d\n", likeliest(tvmgen_digits_map_outputs(&pools).probabilities));
  return 0;
}
