// A column of text from any library that speaks Arrow's C stream interface.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "common/span.h"

// The interface's three structs, whose layout Arrow has frozen.
struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray **children, *dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};

struct ArrowArrayStream {
  int (*get_schema)(ArrowArrayStream*, ArrowSchema*);
  int (*get_next)(ArrowArrayStream*, ArrowArray*);
  const char* (*get_last_error)(ArrowArrayStream*);
  void (*release)(ArrowArrayStream*);
  void* private_data;
};

class ArrowText {
 public:
  explicit ArrowText(ArrowArrayStream& stream) {
    ArrowSchema schema{};
    require(stream.get_schema(&stream, &schema) == 0, "Arrow gave no schema");
    const std::string_view own = schema.format;
    const std::string_view text = schema.dictionary ? schema.dictionary->format : own;
    layout = text == "u" ? kOffsets : text == "U" ? kLongOffsets : text == "vu" ? kViews : kOther;
    if (schema.dictionary) index_bytes = 1 << std::string_view("cCsSiIlL").find(own[0]) / 2 % 4;
    schema.release(&schema);
    for (ArrowArray chunk; is_text();) {
      require(stream.get_next(&stream, &chunk) == 0, "Arrow gave no chunk");
      if (!chunk.release) break;
      chunks.all.push_back(chunk);
      starts.push_back(starts.back() + chunk.length);
    }
  }

  bool is_text() const { return layout != kOther; }
  int64_t n_rows() const { return starts.back(); }

  // Calls visit(row, text) for these rows. A null's text has no data.
  template <class Visitor>
  void for_each(int64_t row, int64_t end, Visitor&& visit) const {
    size_t chunk = std::upper_bound(starts.begin(), starts.end(), row) - starts.begin() - 1;
    for (; row < end; ++chunk) {
      const ArrowArray& array = chunks.all[chunk];
      for (const int64_t stop = std::min(end, starts[chunk + 1]); row < stop; ++row) {
        visit(row, cell(array, row - starts[chunk]));
      }
    }
  }

 private:
  std::string_view cell(const ArrowArray& array, int64_t index) const {
    index += array.offset;
    const auto* is_valid = static_cast<const uint8_t*>(array.buffers[0]);
    if (is_valid && !(is_valid[index / 8] >> index % 8 & 1)) return {};
    if (array.dictionary) {
      uint64_t place = 0;  // every platform that is built for is little-endian
      memcpy(&place, static_cast<const char*>(array.buffers[1]) + index * index_bytes, index_bytes);
      if (place >= uint64_t(array.dictionary->length)) return {};
      return cell(*array.dictionary, int64_t(place));
    }
    if (layout == kOffsets) return between<int32_t>(array, index);
    if (layout == kLongOffsets) return between<int64_t>(array, index);
    // A view is a length and then the text, or if that is too long, where to find it.
    const int32_t* view = static_cast<const int32_t*>(array.buffers[1]) + 4 * index;
    if (view[0] <= 12) return {reinterpret_cast<const char*>(view + 1), size_t(view[0])};
    return {static_cast<const char*>(array.buffers[2 + view[2]]) + view[3], size_t(view[0])};
  }

  template <class Offset>
  static std::string_view between(const ArrowArray& array, int64_t index) {
    const Offset* offset = static_cast<const Offset*>(array.buffers[1]) + index;
    if (offset[0] == offset[1]) return "";
    return {static_cast<const char*>(array.buffers[2]) + offset[0], size_t(offset[1] - offset[0])};
  }

  enum { kOffsets, kLongOffsets, kViews, kOther } layout;
  int index_bytes = 0;
  struct Chunks {
    Chunks() = default;
    Chunks(const Chunks&) = delete;
    ~Chunks() {
      for (ArrowArray& chunk : all) chunk.release(&chunk);
    }
    std::vector<ArrowArray> all;
  } chunks;
  std::vector<int64_t> starts{0};
};
