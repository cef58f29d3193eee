// An embedding table in RocksDB, with row-wise Adagrad. `storage.py` loads it as a library.
#include <math.h>
#include <rocksdb/c.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DIM = 64, MAX_KEYS = 16384, KEY_BYTES = 8 };

typedef struct {
  float weights[DIM], accumulator;
} Record;

static rocksdb_t *db;
static rocksdb_column_family_handle_t *family;
static rocksdb_readoptions_t *reading;
static rocksdb_writeoptions_t *writing;
static rocksdb_writebatch_t *batch;
static int readers = 1;

// A call's distinct keys, rising and big-endian, their records, and each given key's place there.
static uint64_t distinct[MAX_KEYS];
static Record records[MAX_KEYS];
static int places[MAX_KEYS];

static void check(const char *error) {
  if (!error) return;
  fprintf(stderr, "RocksDB: %s\n", error);
  exit(1);
}

// Half the memory caches blocks, indexes and filters, and half buffers writes. Like spilled rows,
// these need not outlast the process, so there is no log.
void table_open(const char *path, size_t memory_bytes) {
  rocksdb_lru_cache_options_t *cache = rocksdb_lru_cache_options_create();
  rocksdb_lru_cache_options_set_capacity(cache, memory_bytes / 2);
  // In the usual 64 shards, whole files' indexes would push each other out.
  rocksdb_lru_cache_options_set_num_shard_bits(cache, 2);
  rocksdb_block_based_table_options_t *blocks = rocksdb_block_based_options_create();
  rocksdb_block_based_options_set_block_cache(blocks, rocksdb_cache_create_lru_opts(cache));
  rocksdb_block_based_options_set_filter_policy(blocks, rocksdb_filterpolicy_create_bloom_full(10));
  rocksdb_block_based_options_set_cache_index_and_filter_blocks(blocks, 1);
  rocksdb_block_based_options_set_cache_index_and_filter_blocks_with_high_priority(blocks, 1);
  rocksdb_block_based_options_set_pin_l0_filter_and_index_blocks_in_cache(blocks, 1);

  rocksdb_options_t *options = rocksdb_options_create();
  rocksdb_options_set_create_if_missing(options, 1);
  rocksdb_options_set_block_based_table_factory(options, blocks);
  rocksdb_options_set_compression(options, rocksdb_no_compression);
  rocksdb_options_set_use_direct_reads(options, 1);
  rocksdb_options_set_use_direct_io_for_flush_and_compaction(options, 1);
  rocksdb_options_compaction_readahead_size(options, 2 << 20);
  rocksdb_options_set_write_buffer_size(options, memory_bytes / 4);
  rocksdb_options_set_max_write_buffer_number(options, 2);
  rocksdb_options_set_memtable_prefix_bloom_size_ratio(options, 0.02);
  rocksdb_options_set_memtable_whole_key_filtering(options, 1);
  // A hot row then takes room in the buffer only once.
  rocksdb_options_set_allow_concurrent_memtable_write(options, 0);
  rocksdb_options_set_inplace_update_support(options, 1);

  const char *name = "default";
  const rocksdb_options_t *family_options = options;
  char *error = NULL;
  db = rocksdb_open_column_families(options, path, 1, &name, &family_options, &family, &error);
  check(error);
  reading = rocksdb_readoptions_create();
  writing = rocksdb_writeoptions_create();
  rocksdb_writeoptions_disable_WAL(writing, 1);
  batch = rocksdb_writebatch_create();
}

void table_close(void) {
  rocksdb_column_family_handle_destroy(family);
  rocksdb_close(db);
}

// Without io_uring a MultiGet waits for one read at a time, so a call's keys can be split over threads.
void table_set_readers(int count) { readers = count; }

static int by_key(const void *left, const void *right) {
  uint64_t a = **(const uint64_t *const *)left, b = **(const uint64_t *const *)right;
  return (a > b) - (a < b);
}

// Fills `distinct` and `places`, and returns the number of the former.
static int sort_out(const uint64_t *keys, int count) {
  static const uint64_t *sorted[MAX_KEYS];
  check(count > MAX_KEYS ? "too many keys" : NULL);
  for (int i = 0; i < count; i++) sorted[i] = keys + i;
  qsort(sorted, count, sizeof *sorted, by_key);
  int found = 0;
  for (int i = 0; i < count; i++) {
    if (i == 0 || *sorted[i] != *sorted[i - 1]) distinct[found++] = __builtin_bswap64(*sorted[i]);
    places[sorted[i] - keys] = found - 1;
  }
  return found;
}

static void read_records(int count) {
  static const char *names[MAX_KEYS];
  static size_t sizes[MAX_KEYS];
  static rocksdb_pinnableslice_t *values[MAX_KEYS];
  static char *errors[MAX_KEYS];
#pragma omp parallel for num_threads(readers)
  for (int reader = 0; reader < readers; reader++) {
    int first = count * reader / readers, end = count * (reader + 1) / readers;
    for (int i = first; i < end; i++) names[i] = (char *)(distinct + i), sizes[i] = KEY_BYTES;
    rocksdb_batched_multi_get_cf(db, reading, family, end - first, names + first, sizes + first,
                                 values + first, errors + first, true);
    for (int i = first; i < end; i++) {
      size_t size = 0;
      check(errors[i]);
      const char *value = rocksdb_pinnableslice_value(values[i], &size);
      check(size == sizeof(Record) ? NULL : "a row is missing");
      memcpy(records + i, value, size);
      rocksdb_pinnableslice_destroy(values[i]);
    }
  }
}

static void write_records(int count) {
  char *error = NULL;
  rocksdb_writebatch_clear(batch);
  for (int i = 0; i < count; i++)
    rocksdb_writebatch_put(batch, (char *)(distinct + i), KEY_BYTES, (char *)(records + i), sizeof(Record));
  rocksdb_write(db, writing, batch, &error);
  check(error);
}

void table_assign(const uint64_t *keys, int count, const float (*rows)[DIM]) {
  int found = sort_out(keys, count);
  memset(records, 0, found * sizeof(Record));
  for (int i = 0; i < count; i++) memcpy(records[places[i]].weights, rows[i], sizeof *rows);
  write_records(found);
}

void table_pull(const uint64_t *keys, int count, float (*rows)[DIM]) {
  read_records(sort_out(keys, count));
  for (int i = 0; i < count; i++) memcpy(rows[i], records[places[i]].weights, sizeof *rows);
}

void table_push(const uint64_t *keys, int count, const float (*grads)[DIM], float lr) {
  static float sums[MAX_KEYS][DIM];
  int found = sort_out(keys, count);
  read_records(found);
  memset(sums, 0, found * sizeof *sums);
  for (int i = 0; i < count; i++)
    for (int j = 0; j < DIM; j++) sums[places[i]][j] += grads[i][j];
  for (int i = 0; i < found; i++) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int j = 0; j < DIM; j++) squares += sums[i][j] * sums[i][j];
    records[i].accumulator += squares / DIM;
    float step = lr / (sqrtf(records[i].accumulator) + 1e-10f);
    for (int j = 0; j < DIM; j++) records[i].weights[j] -= step * sums[i][j];
  }
  write_records(found);
}
