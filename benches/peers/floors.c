// What the hardware allows: the least work that a pull, a push and a round trip could be.
//
//   floors ROWS small|huge PEER_CPU
//
// It prints "ready", and then answers each line "CASE KEYS SECONDS" on its input with JSON. The cases
// are array, hashed, mailbox, adagrad, tcp-pull, tcp-push and line, where KEYS is the number of round
// trips to a sample. The two over TCP only exchange the bytes of so many keys and rows.
// This is a model for timing only: its index reserves a key and never grows.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <math.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "timing.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum { AHEAD = 32, HUGE_PAGE = 2 << 20, ROW_BYTES = DIM * sizeof(float) };

typedef struct {
  uint64_t key_plus_one;
  uint32_t row;
  _Atomic uint32_t version;
} Slot;

typedef struct {
  _Alignas(128) _Atomic uint64_t ask;  // a sequence number above 16 bits of key count
  _Alignas(128) _Atomic uint64_t done;
  _Alignas(128) uint64_t keys[MAX_KEYS];
  float rows[MAX_KEYS * DIM];
} Mailbox;

static const uint64_t STOP = UINT64_MAX;
static float *weights, *sums;
static Slot *slots;
static uint64_t slot_mask, sequence;
static Mailbox *mailbox;
static int burst;

// Shared memory, made huge the way that the store makes it.
static void *map(size_t bytes, int huge) {
  bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  int file = memfd_create("floors", 0);
  require(file >= 0 && ftruncate(file, bytes) == 0, "create shared memory");
  char *room = mmap(0, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(room != MAP_FAILED, "reserve addresses");
  room += -(uintptr_t)room % HUGE_PAGE;
  int flags = MAP_SHARED | MAP_FIXED | (huge ? 0 : MAP_POPULATE);
  require(mmap(room, bytes, PROT_READ | PROT_WRITE, flags, file, 0) == room, "map shared memory");
  for (size_t at = 0; huge && at < bytes; at += HUGE_PAGE) {
    room[at] = 0;
    int tries = 5;
    while (madvise(room + at, HUGE_PAGE, MADV_COLLAPSE) != 0) require(--tries, "get huge pages");
  }
  return room;
}

// Into the second level of cache, which keeps more misses in flight than the first.
static void prefetch(const void *line) { __builtin_prefetch(line, 0, 2); }

static void prefetch_row(const float *row) {
  prefetch(row);
  prefetch(row + 16);
}

static void array(const uint64_t *keys, int count, float *out) {
  for (int i = 0; i < count; i++) {
    if (i + AHEAD < count) prefetch_row(weights + keys[i + AHEAD] * DIM);
    memcpy(out + i * DIM, weights + keys[i] * DIM, ROW_BYTES);
  }
}

static Slot *probe(uint64_t key, uint64_t wanted) {
  size_t at = mix(key) & slot_mask;
  while (slots[at].key_plus_one != wanted) at = (at + 1) & slot_mask;
  return slots + at;
}

// Three stages, AHEAD keys apart: fetch the slot, fetch the row, copy it under its version.
static void hashed(const uint64_t *keys, int count, float *out) {
  static Slot *found[MAX_KEYS];
  for (int i = 0; i < count + 2 * AHEAD; i++) {
    int finding = i - AHEAD, copying = i - 2 * AHEAD;
    if (i < count) prefetch(slots + (mix(keys[i]) & slot_mask));
    if (finding >= 0 && finding < count) {
      found[finding] = probe(keys[finding], keys[finding] + 1);
      prefetch_row(weights + (size_t)found[finding]->row * DIM);
    }
    if (copying < 0) continue;
    Slot *slot = found[copying];
    uint32_t version;
    do {
      version = slot->version;
      memcpy(out + copying * DIM, weights + (size_t)slot->row * DIM, ROW_BYTES);
    } while (version & 1 || version != slot->version);
  }
}

static void adagrad(const uint64_t *keys, int count, float *grads) {
  for (int i = 0; i < count; i++) {
    if (i + AHEAD < count) {
      prefetch_row(weights + keys[i + AHEAD] * DIM);
      prefetch_row(sums + keys[i + AHEAD] * DIM);
    }
    float *restrict row = weights + keys[i] * DIM, *restrict sum = sums + keys[i] * DIM;
    for (int j = 0; j < DIM; j++) {
      float grad = grads[i * DIM + j];
      sum[j] += grad * grad;
      row[j] -= 0.01f * grad / (sqrtf(sum[j]) + 1e-10f);
    }
  }
}

static void ask(int count) {
  atomic_store_explicit(&mailbox->ask, ++sequence << 16 | count, memory_order_release);
  while (atomic_load_explicit(&mailbox->done, memory_order_acquire) != sequence) {}
}

static void through_mailbox(const uint64_t *keys, int count, float *out) {
  memcpy(mailbox->keys, keys, count * sizeof *keys);
  ask(count);
  memcpy(out, mailbox->rows, count * ROW_BYTES);
}

static void cache_lines(const uint64_t *keys, int count, float *out) {
  (void)keys, (void)count, (void)out;
  for (int i = 0; i < burst; i++) ask(0);
}

static void *answer(void *unused) {
  for (uint64_t last = 0, asked;; last = asked) {
    while ((asked = atomic_load_explicit(&mailbox->ask, memory_order_acquire)) == last) {}
    if (asked == STOP) return unused;
    if (asked & 0xffff) hashed(mailbox->keys, asked & 0xffff, mailbox->rows);
    atomic_store_explicit(&mailbox->done, asked >> 16, memory_order_release);
  }
}

// The two ends of a connection, and the bytes that each sends in an exchange.
static int sockets[2];
static size_t sent_bytes[2];

static void connect_sockets(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t length = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
  require(!bind(listener, (void *)&address, length) && !listen(listener, 1) &&
              !getsockname(listener, (void *)&address, &length) &&
              !connect(sockets[0], (void *)&address, length),
          "connect over loopback");
  sockets[1] = accept(listener, 0, 0);
  close(listener);
  for (int end = 0; end < 2; end++) setsockopt(sockets[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

static void send_all(int end, const char *bytes) {
  require(send(sockets[end], bytes, sent_bytes[end], 0) == (ssize_t)sent_bytes[end], "send");
}

// Spins, and returns whether the other end is still there.
static int receive_all(int end, char *bytes) {
  for (size_t have = 0, wanted = sent_bytes[!end]; have < wanted;) {
    ssize_t got = recv(sockets[end], bytes + have, wanted - have, MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno != EAGAIN)) return 0;
    if (got > 0) have += got;
  }
  return 1;
}

static void exchange(const uint64_t *keys, int count, float *out) {
  static char bytes[MAX_KEYS * (8 + ROW_BYTES)];
  (void)keys, (void)count, (void)out;
  send_all(0, bytes);
  require(receive_all(0, bytes), "receive");
}

static void *answer_exchanges(void *unused) {
  static char bytes[MAX_KEYS * (8 + ROW_BYTES)];
  while (receive_all(1, bytes)) send_all(1, bytes);
  close(sockets[1]);
  return unused;
}

static pthread_t start_answering(int cpu, void *answerer(void *)) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus);
  pthread_t thread;
  mailbox->ask = 0;
  require(pthread_create(&thread, &attributes, answerer, 0) == 0, "start a thread on the peer's core");
  pthread_attr_destroy(&attributes);
  return thread;
}

int main(int argc, char **argv) {
  require(argc == 4 && atoll(argv[1]) > 0, "run without ROWS, small or huge, and PEER_CPU");
  uint64_t rows = atoll(argv[1]);
  int huge = !strcmp(argv[2], "huge");
  while (slot_mask + 1 < 2 * rows) slot_mask = 2 * slot_mask + 1;
  mailbox = map(sizeof *mailbox, 0);
  weights = map(rows * ROW_BYTES, huge);
  sums = map(rows * ROW_BYTES, huge);
  slots = map((slot_mask + 1) * sizeof *slots, huge);
  for (size_t i = 0; i < rows * DIM; i++) weights[i] = sums[i] = 1;
  for (uint64_t key = 0; key < rows; key++) *probe(key, 0) = (Slot){key + 1, key, 0};
  puts("ready");
  fflush(stdout);

  char name[16];
  int count;
  double seconds;
  while (scanf("%15s %d %lf", name, &count, &seconds) == 3) {
    if (!strcmp(name, "array")) {
      measure(array, rows, count, seconds, 1);
    } else if (!strcmp(name, "hashed")) {
      measure(hashed, rows, count, seconds, 1);
    } else if (!strcmp(name, "adagrad")) {
      measure(adagrad, rows, count, seconds, 1);
    } else if (!strcmp(name, "tcp-pull") || !strcmp(name, "tcp-push")) {
      require(count > 0 && count <= MAX_KEYS, "take so many keys");
      int is_push = !strcmp(name, "tcp-push");
      sent_bytes[0] = count * (8 + is_push * ROW_BYTES);
      sent_bytes[1] = is_push ? 8 : count * ROW_BYTES;
      connect_sockets();
      pthread_t thread = start_answering(atoi(argv[3]), answer_exchanges);
      measure(exchange, rows, count, seconds, 1);
      close(sockets[0]);
      pthread_join(thread, 0);
    } else {
      int is_line = !strcmp(name, "line");
      require(count > 0 && (is_line || !strcmp(name, "mailbox")), "run that case");
      pthread_t thread = start_answering(atoi(argv[3]), answer);
      burst = is_line ? count : 1;
      measure(is_line ? cache_lines : through_mailbox, rows, is_line ? 0 : count, seconds, burst);
      mailbox->ask = STOP;
      pthread_join(thread, 0);
    }
  }
}
