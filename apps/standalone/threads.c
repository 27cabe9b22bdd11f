/* The digits model in a hosted program: an `llvm` archive, on two threads. */
#include <stdio.h>

#include "digit.h"
#include "mlfc_thread_pool.h"
#include "tvmgen_digits.h"

int main(void) {
  float image[TVMGEN_DIGITS_IMAGE_SIZE / sizeof(float)];
  float probabilities[TVMGEN_DIGITS_PROBABILITIES_SIZE / sizeof(float)];
  struct tvmgen_digits_inputs inputs = {.image = image};
  struct tvmgen_digits_outputs outputs = {.probabilities = probabilities};
  draw_digit(image);

  /* Without this, the model runs on the calling thread alone. */
  mlfc_pool_start(2);
  int32_t status = tvmgen_digits_run(&inputs, &outputs);
  mlfc_pool_stop();
  if (status) return 1;
  printf("%d\n", likeliest(probabilities));
  return 0;
}
