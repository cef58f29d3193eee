// What the C programs share: random keys, the timing loop and its JSON line.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { DIM = 32, MAX_KEYS = 16384, MAX_SAMPLES = 1 << 22 };

typedef void Call(const uint64_t *keys, int count, float *rows);

static void require(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "cannot %s\n", what);
  exit(1);
}

static int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9;
  return x ^ x >> 32;
}

static int ascending(const void *left, const void *right) {
  int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
  return (a > b) - (a < b);
}

// Times `call` on `count` new keys below `rows`, after a warm-up of a tenth of `seconds`.
// One call makes `burst` operations.
static void measure(Call *call, uint64_t rows, int count, double seconds, int burst) {
  static uint64_t keys[MAX_KEYS], drawn;
  static _Alignas(64) float values[MAX_KEYS * DIM];
  static int64_t samples[MAX_SAMPLES];
  require(count >= 0 && count <= MAX_KEYS, "take so many keys");
  for (int i = 0; i < count * DIM; i++) values[i] = 0.01f;
  int64_t warm = now_ns() + seconds * 1e8, deadline = warm + seconds * 1e9, end;
  size_t taken = 0;
  do {
    for (int i = 0; i < count; i++) keys[i] = mix(++drawn) % rows;
    int64_t start = now_ns();
    call(keys, count, values);
    __asm__ volatile("" : : "r"(values) : "memory");
    end = now_ns();
    if (start >= warm) samples[taken++] = (end - start) / burst;
  } while (taken == 0 || (end < deadline && taken < MAX_SAMPLES));
  qsort(samples, taken, sizeof *samples, ascending);
#define AT(thousandths) (long long)samples[(taken * thousandths + 999) / 1000 - 1]
  printf("{\"p50_ns\":%lld,\"p99_ns\":%lld,\"p999_ns\":%lld,\"max_ns\":%lld,\"iters\":%zu}\n", AT(500),
         AT(990), AT(999), AT(1000), taken * burst);
  fflush(stdout);
}
