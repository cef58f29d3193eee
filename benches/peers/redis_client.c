// Random MGETs of 128-byte rows, from the leanest client that Redis could have: binary keys, one
// write, and a spinning read. redis-benchmark would send 12-digit keys and sleep for each reply.
//
//   redis_client ROWS PORT
//
// It fills the server on 127.0.0.1, prints "ready", and then answers each line "mget KEYS SECONDS"
// on its input with JSON.
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "timing.h"

#define ROW_HEAD "$128\r\n"
enum { ROW_BYTES = DIM * sizeof(float), HEAD_BYTES = sizeof ROW_HEAD - 1, FILL_KEYS = 1024 };
_Static_assert(ROW_BYTES == 128, "ROW_HEAD gives the length");

static int server;
static char buffer[64 + MAX_KEYS * (ROW_BYTES + 32)];

static char *put(char *at, const char *head, const void *bytes, size_t length) {
  size_t head_length = strlen(head);
  memcpy(at, head, head_length);
  memcpy(at + head_length, bytes, length);
  memcpy(at + head_length + length, "\r\n", 2);
  return at + head_length + length + 2;
}

// Sends the buffer up to `end`, and reads a reply that starts with `first` and has `length` bytes.
static void exchange(const char *end, char first, size_t length) {
  for (const char *at = buffer; at < end;) {
    ssize_t sent = write(server, at, end - at);
    require(sent > 0, "write to Redis");
    at += sent;
  }
  for (size_t have = 0; have < length;) {
    ssize_t got = recv(server, buffer + have, length - have, MSG_DONTWAIT);
    require(got > 0 || (got < 0 && errno == EAGAIN), "read from Redis");
    if (got < 0) continue;
    have += got;
    require(buffer[0] == first, "understand Redis's reply");
  }
}

static void mget(const uint64_t *keys, int count, float *out) {
  char *at = buffer + sprintf(buffer, "*%d\r\n$4\r\nMGET\r\n", count + 1);
  for (int i = 0; i < count; i++) at = put(at, "$8\r\n", keys + i, 8);
  size_t head = snprintf(0, 0, "*%d\r\n", count), stride = HEAD_BYTES + ROW_BYTES + 2;
  exchange(at, '*', head + count * stride);
  for (int i = 0; i < count; i++) memcpy(out + i * DIM, buffer + head + i * stride + HEAD_BYTES, ROW_BYTES);
  require(!memcmp(out + (count - 1) * DIM, keys + count - 1, 8), "find the key in its row");
}

int main(int argc, char **argv) {
  require(argc == 3 && atoll(argv[1]) > 0, "run without ROWS and PORT");
  uint64_t rows = atoll(argv[1]);
  struct sockaddr_in address = {
      .sin_family = AF_INET, .sin_port = htons(atoi(argv[2])), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  server = socket(AF_INET, SOCK_STREAM, 0);
  require(connect(server, (struct sockaddr *)&address, sizeof address) == 0, "connect to Redis");
  setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));

  for (uint64_t key = 0; key < rows;) {
    int count = rows - key < FILL_KEYS ? rows - key : FILL_KEYS;
    char *at = buffer + sprintf(buffer, "*%d\r\n$4\r\nMSET\r\n", 2 * count + 1);
    for (int i = 0; i < count; i++, key++) {
      uint64_t row[ROW_BYTES / 8] = {key};
      at = put(put(at, "$8\r\n", &key, 8), ROW_HEAD, row, ROW_BYTES);
    }
    exchange(at, '+', strlen("+OK\r\n"));
  }
  puts("ready");
  fflush(stdout);

  int count;
  double seconds;
  while (scanf(" mget %d %lf", &count, &seconds) == 2 && count > 0) measure(mget, rows, count, seconds, 1);
}
