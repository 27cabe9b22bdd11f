/* Executes AMX and VDPBF16PS where the CPU refuses them, from the machine code itself.
 * The encodings and the meanings are those of Intel's manual. Any misuse ends the process. */
#define _GNU_SOURCE
#include <cpuid.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define REQUIRE(x) ((x) ? (void)0 : (fprintf(stderr, "matrices.c: %s\n", #x), abort()))

enum { NONE, P66, PF3, PF2 };
typedef union { uint8_t u8[64]; int8_t i8[64]; uint16_t u16[32]; int32_t i32[16]; float f32[16]; } Row;

static __thread struct { uint8_t palette, start, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } config;
static __thread Row tiles[8][16];
static unsigned offsets[8];
static struct sigaction previous;
long executed;

static float bfloat(uint16_t bits) {
  union { uint32_t bits; float value; } x = {bits & 0x7F80 ? (uint32_t)bits << 16 : 0};
  return x.value;
}

static float half(uint16_t bits) {
  _Float16 value;
  memcpy(&value, &bits, 2);
  return value;
}

static Row* tile(int number) {
  REQUIRE(config.palette == 1 && number < 8 && config.rows[number] == 16 && config.bytes[number] == 64);
  return tiles[number];
}

/* Decodes a ModRM of memory, and moves past it. `small` scales a displacement of one byte. */
static uint8_t* operand(const uint8_t** code, greg_t* r, int x, int b, int small, int64_t* index) {
  static const int order[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  int mode = **code >> 6, base = *(*code)++ & 7;
  int32_t displacement = 0;
  *index = 0;
  if (base == 4) {
    int sib = *(*code)++, number = (sib >> 3 & 7) | x << 3;
    *index = number == 4 ? 0 : r[order[number]] << (sib >> 6);
    base = sib & 7;
  }
  REQUIRE(mode || base != 5);
  if (mode == 1) displacement = (int8_t) * (*code)++ * small;
  if (mode == 2) memcpy(&displacement, *code, 4), *code += 4;
  return (uint8_t*)r[order[base | b << 3]] + displacement;
}

static void multiply(int opcode, int prefix, Row* c, Row* a, Row* b) {
  REQUIRE(c != a && c != b && a != b);
  for (int m = 0; m < 16; m++)
    for (int k = 0; k < 16; k++)
      for (int n = 0; n < 16; n++) {
        for (int i = 0; i < 4 && opcode == 0x5E; i++)
          c[m].i32[n] += (prefix >= PF3 ? a[m].i8[4 * k + i] : a[m].u8[4 * k + i]) *
                         (prefix & 1 ? b[k].i8[4 * n + i] : b[k].u8[4 * n + i]);
        float (*widen)(uint16_t) = prefix == PF3 ? bfloat : half;
        for (int i = 0; i < 2 && opcode == 0x5C; i++)
          c[m].f32[n] = fmaf(widen(a[m].u16[2 * k + i]), widen(b[k].u16[2 * n + i]), c[m].f32[n]);
      }
}

static const uint8_t* amx(const uint8_t* code, greg_t* r) {
  REQUIRE((code[1] & 0x9F) == 0x82 && !(code[2] & 0x84));
  int x = !(code[1] & 0x40), b = !(code[1] & 0x20), third = ~code[2] >> 3 & 15, prefix = code[2] & 3;
  int opcode = code[3], modrm = code[4], first = modrm >> 3 & 7;
  int64_t index;
  code += 4;
  if (modrm < 0xC0) {
    uint8_t* place = operand(&code, r, x, b, 1, &index);
    if (opcode == 0x49 && prefix == NONE) {
      memcpy(&config, place + index, 64), memset(tiles, 0, sizeof tiles);
      for (int n = 0; n < 14; n++) REQUIRE(!config.reserved[n] && !config.start);
      for (int n = 8; n < 16; n++) REQUIRE(!config.rows[n] && !config.bytes[n]);
      return code;
    }
    REQUIRE(opcode == 0x4B && prefix >= PF3);
    for (int n = 0; n < 16; n++, place += index)
      prefix == PF2 ? memcpy(tile(first) + n, place, 64) : memcpy(place, tile(first) + n, 64);
    return code;
  }
  REQUIRE(opcode == 0x49 || opcode == 0x5C || opcode == 0x5E);
  if (opcode != 0x49) multiply(opcode, prefix, tile(first), tile(modrm & 7), tile(third));
  else if (prefix == PF2) memset(tile(first), 0, sizeof tiles[0]);
  else memset(&config, 0, sizeof config);
  return code + 1;
}

/* Copies a ZMM register from or to the XSAVE area, which leaves out the parts that are all zeros. */
static void zmm(uint8_t* area, int number, Row* row, int writes) {
  static const struct { int part, start, size, total; } low[] = {{1, 0, 16, 256}, {2, 16, 16, 256}, {6, 32, 32, 512}},
                                                       high = {7, 0, 64, 1024};
  uint64_t* present = (uint64_t*)(area + 512);
  for (int n = 0; n < (number < 16 ? 3 : 1); n++) {
    __auto_type x = number < 16 ? low[n] : high;
    if (!(*present >> x.part & 1)) memset(area + offsets[x.part], 0, x.total), *present |= 1 << x.part;
    uint8_t* place = area + offsets[x.part] + number % 16 * x.size;
    writes ? memcpy(place, row->u8 + x.start, x.size) : memcpy(row->u8 + x.start, place, x.size);
  }
}

static const uint8_t* vdpbf16ps(const uint8_t* code, mcontext_t* context) {
  REQUIRE((code[1] & 15) == 2 && (code[2] & 0x87) == 4 + PF3 && (code[3] & 0xE7) == 0x40 && code[4] == 0x52);
  uint8_t* area = (uint8_t*)context->fpregs;
  int x = !(code[1] & 0x40), b = !(code[1] & 0x20), broadcasts = code[3] & 0x10, modrm = code[5];
  int first = (modrm >> 3 & 7) | !(code[1] & 0x80) << 3 | !(code[1] & 0x10) << 4;
  Row sums, left, right;
  zmm(area, first, &sums, 0), zmm(area, (~code[2] >> 3 & 15) | !(code[3] & 8) << 4, &left, 0);
  code += 5;
  if (modrm >= 0xC0) {
    zmm(area, (modrm & 7) | b << 3 | x << 4, &right, 0), code++;
  } else {
    int64_t index;
    uint8_t* place = operand(&code, context->gregs, x, b, broadcasts ? 4 : 64, &index);
    for (int n = 0; n < 16; n++) memcpy(&right.i32[n], place + index + (broadcasts ? 0 : 4 * n), 4);
  }
  for (int n = 31; n >= 0; n--) sums.f32[n / 2] = fmaf(bfloat(left.u16[n]), bfloat(right.u16[n]), sums.f32[n / 2]);
  zmm(area, first, &sums, 1);
  return code;
}

static void handle(int signal, siginfo_t* info, void* pointer) {
  mcontext_t* context = &((ucontext_t*)pointer)->uc_mcontext;
  const uint8_t* code = (const uint8_t*)context->gregs[REG_RIP];
  REQUIRE(*code == 0xC4 || *code == 0x62);
  context->gregs[REG_RIP] = (greg_t)(*code == 0xC4 ? amx(code, context->gregs) : vdpbf16ps(code, context));
  __atomic_add_fetch(&executed, 1, __ATOMIC_RELAXED);
}

void install(void) {
  unsigned unused;
  offsets[1] = 160;
  for (int part = 2; part < 8; part++) __cpuid_count(0xD, part, unused, offsets[part], unused, unused);
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, &previous);
}

void uninstall(void) { sigaction(SIGILL, &previous, NULL); }
