/* An input for the digits model, and how to read its output. */
#ifndef DIGIT_H_
#define DIGIT_H_

static void draw_digit(float* image) {
  static const char three[] =
      "  ####  "
      "     #  "
      "    ##  "
      "   ##   "
      "    ##  "
      "     ## "
      "     ## "
      "  ####  ";
  for (int i = 0; i < 64; ++i) image[i] = three[i] == '#';
}

static int likeliest(const float* probabilities) {
  int best = 0;
  for (int i = 1; i < 10; ++i) best = probabilities[i] > probabilities[best] ? i : best;
  return best;
}

#endif /* DIGIT_H_ */
