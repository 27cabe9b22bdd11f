/* Keeps the message of a packed function that refused its arguments. */
#include "mlfc_packed.h"

/* An application's own definitions, or TVM's, take the place of these. */
#if defined(__GNUC__)
#define WEAK __attribute__((weak))
#else
#define WEAK
#endif

#if defined(__GNUC__) && (defined(__linux__) || defined(__APPLE__))
#define PER_THREAD __thread
#else
#define PER_THREAD
#endif

/* Generated code passes only literals, so the text needs no copy. */
static PER_THREAD const char* last_error;

WEAK void TVMAPISetLastError(const char* message) { last_error = message; }

WEAK const char* TVMGetLastError(void) { return last_error ? last_error : ""; }
