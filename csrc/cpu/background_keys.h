// The keys of a whole background, which the methods that prepare one share.
#pragma once

#include "common/encode.h"
#include "common/span.h"

// They lie as [key column][row], with the rows padded to whole tiles.
template <class Key>
struct BackgroundKeys {
  BackgroundKeys(Span<Key> keys, Size n_rows)
      : keys(keys),
        n_rows(n_rows),
        padded((n_rows + kBackgroundTile - 1) & -Size(kBackgroundTile)) {}

  Span<Key> column(Size index) const { return keys.slice(index * padded, (index + 1) * padded); }

  const Span<Key> keys;
  const Size n_rows, padded;
};

inline void encode_all(const Encoding& encoding, const Rows& rows, Span<Word> all_keys) {
  constexpr int kStep = 8;  // as many searches as there are registers for
  const BackgroundKeys keys(all_keys, rows.count);
  for (Word column = 0; column < encoding.n_columns; ++column) {
    const Span<Word> own = keys.column(column);
    for (Size row = 0; row < own.size; row += kStep) {
      encode<kStep>(encoding, rows, row, column, &own[row]);
    }
    for (Word& key : own) key <<= encoding.key_shift;
  }
}
