/* Loads a library and calls it once. Reads each argument's size and bytes, and writes the status
 * and then the bytes as they have become. Its own arguments are the library and the threads. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define dlopen(path, flags) LoadLibraryA(path)
#define dlsym GetProcAddress
#else
#include <dlfcn.h>
#endif

enum { ALIGNMENT = 64, MAX_ARGUMENTS = 64 };

int main(int argc, char** argv) {
#ifdef _WIN32
  _setmode(0, _O_BINARY);
  _setmode(1, _O_BINARY);
#endif
  void* library = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (!library) return 2;
  int32_t (*set_threads)(int32_t) = (void*)dlsym(library, "tvmgen_default_set_threads");
  int32_t (*invoke)(void* const*) = (void*)dlsym(library, "tvmgen_default_invoke");
  if (set_threads(atoi(argv[2]))) return 3;

  void* pointers[MAX_ARGUMENTS];
  uint32_t sizes[MAX_ARGUMENTS], count = 0;
  for (; count < MAX_ARGUMENTS && fread(&sizes[count], 4, 1, stdin); count++) {
    char* memory = malloc(sizes[count] + ALIGNMENT);
    pointers[count] = memory + -(uintptr_t)memory % ALIGNMENT;
    if (fread(pointers[count], 1, sizes[count], stdin) != sizes[count]) return 4;
  }
  int32_t status = invoke(pointers);
  fwrite(&status, 4, 1, stdout);
  for (uint32_t n = 0; n < count; n++) fwrite(pointers[n], 1, sizes[n], stdout);
  return 0;
}
