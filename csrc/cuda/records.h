// What _engines/_cuda/_launch.py hands to the kernels, besides a program's own records.
#pragma once

#include "common/records.h"

// Blocks of the first and last kernel take one tile, and this many columns.
inline constexpr int kEncodeColumns = 8;
inline constexpr int kAssembleColumns = 32, kAssembleWarps = 8;
inline constexpr int kFewRowsThreads = 256;

struct Batch {
  Rows rows;
  void* output;           // [row][column]
  const double* weights;  // if not null, each row's values times its weight are added to the output
  Word n_tiles, n_key_columns, output_is_double;
  Word n_slots, n_table_slots;  // the tables' come first
  float* sums;                  // [tile][slot][row]

  Short* table_keys;  // [tile][key column][row]
  Word warps_with_rows;

  void* keys;  // the walk's, likewise
  Word* next_job;
  float* scratch;  // [warp][...]
  char* paths;     // [warp][...], unless they are in shared memory
  // A warp's shared memory holds its sums, then its keys, then its path.
  Word shared_keys_at, shared_path_at, shared_bytes, path_bytes;
};
