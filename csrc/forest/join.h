// Copies trees from a library's own arrays to those of a Forest, in one pass over each tree.
#pragma once

#include "common/binding.h"
#include "forest/survey.h"

// One field of the nodes, as a list of arrays: one for each tree, or a single one for all.
template <class T>
struct NodeField {
  // Numbers of 64 bits may be given in 32.
  using Narrow =
      std::conditional_t<sizeof(T) == 1, T, std::conditional_t<std::is_integral_v<T>, int, float>>;

  // The numbers of one tree. A library may keep them among other fields, and unaligned.
  struct OfTree {
    const char* data;
    Py_ssize_t stride;
    bool is_narrow;

    T at(Size node, Size column = 0) const {
      return is_narrow ? read<Narrow>(node, column) : read<T>(node, column);
    }

    template <class Number>
    T read(Size node, Size column) const {
      Number number;
      memcpy(&number, data + Py_ssize_t(node) * stride + column * sizeof number, sizeof number);
      return T(number);
    }
  };

  OfTree of_tree(Span<const long long> tree_start, Size tree, Size n_columns = 1) const {
    const bool is_whole = arrays.size() == 1;
    require(is_whole || arrays.size() + 1 == tree_start.size, "a field lacks some trees");
    const Py_buffer& view = arrays[is_whole ? 0 : tree].view;
    const long long first = is_whole ? 0 : tree_start[tree];
    const long long n_nodes = tree_start[is_whole ? tree_start.size - 1 : tree + 1] - first;
    require(view.shape[0] == n_nodes && Size(view.len) >= n_nodes * n_columns * view.itemsize,
            "a field does not have one entry per node");
    const char* data = static_cast<const char*>(view.buf);
    return {data + (tree_start[tree] - first) * view.strides[0], view.strides[0],
            view.itemsize != sizeof(T)};
  }

  std::vector<Matrix> arrays;
};

template <class T>
class Argument<NodeField<T>> {
 public:
  explicit Argument(PyObject* list) : field{std::vector<Matrix>(std::max(PyList_Size(list), {}))} {
    if (PyErr_Occurred()) throw PythonError();
    for (size_t i = 0; i < field.arrays.size(); ++i) {
      Py_buffer& view = field.arrays[i].view;
      if (PyObject_GetBuffer(PyList_GetItem(list, i), &view, PyBUF_STRIDES) < 0) {
        throw PythonError();
      }
      const bool is_flat = view.ndim == 1 || (view.ndim && PyBuffer_IsContiguous(&view, 'C'));
      const bool is_narrow = view.itemsize == sizeof(typename NodeField<T>::Narrow);
      require((view.itemsize == sizeof(T) || is_narrow) && is_flat, "a field has the wrong type");
    }
  }

  const NodeField<T>& get() const { return field; }

 private:
  NodeField<T> field;
};

template <class T>
T* writable(const T* array) {
  return const_cast<T*>(array);
}

// Turns x < t into x <= the float before t. Nothing is below minus infinity, so such a split gets
// an infinite threshold, and has its two sides exchanged.
inline void make_inclusive(const Forest& forest, Size node) {
  double& threshold = writable(forest.threshold)[node];
  if (threshold == -INFINITY) {
    threshold = INFINITY;
    std::swap(writable(forest.left)[node], writable(forest.right)[node]);
    writable(forest.missing_left)[node] ^= 1;
  } else {
    threshold = nextafterf(float(threshold), -INFINITY);
  }
}

// Fills in the forest's arrays of the same names, and clears whatever the library left in unused
// fields. The given children count from their own tree's root. A leaf holds the `value_columns`
// of the given values, times `scale`. With `sums_covers`, only the leaves' covers are read, and
// children have to come after their parents. `is_strict` is as in _models/_readers/_nodes.py.
inline void join_trees(const Forest& forest, const NodeField<long long>& lefts,
                       const NodeField<long long>& rights, const NodeField<long long>& features,
                       const NodeField<double>& thresholds, const NodeField<Byte>& missing_lefts,
                       const NodeField<double>& covers, const NodeField<double>& values,
                       Span<const long long> value_columns, double scale, bool is_strict,
                       bool sums_covers, int n_threads) {
  value_columns.require_size(forest.leaf_width);
  require(value_columns.size, "the leaves have no values");
  const Size n_columns = 1 + *std::max_element(value_columns.begin(), value_columns.end());
  const Span<const long long> starts{forest.tree_start, forest.n_trees + Size(1)};
  const auto join = [&](Size tree) {
    const auto left = lefts.of_tree(starts, tree), right = rights.of_tree(starts, tree);
    const auto feature = features.of_tree(starts, tree);
    const auto threshold = thresholds.of_tree(starts, tree), cover = covers.of_tree(starts, tree);
    const auto missing_left = missing_lefts.of_tree(starts, tree);
    const auto value = values.of_tree(starts, tree, n_columns);
    const long long root = starts[tree], size = forest.n_nodes(tree);
    // What is out of range stays so in 32 bits, for the survey to name.
    const auto child = [&](long long at) { return int(root + (at < 0 || at >= size ? 0 : at)); };
    for (long long own = 0, node = root; own < size; ++own, ++node) {
      const bool is_split = left.at(own) != kLeaf;
      writable(forest.left)[node] = is_split ? child(left.at(own)) : kLeaf;
      writable(forest.right)[node] = is_split ? child(right.at(own)) : kLeaf;
      writable(forest.feature)[node] =
          is_split ? int(std::clamp<long long>(feature.at(own), -1, INT32_MAX)) : 0;
      writable(forest.threshold)[node] = is_split ? threshold.at(own) : 0;
      writable(forest.missing_left)[node] = is_split && missing_left.at(own);
      if (is_split && is_strict) make_inclusive(forest, node);
      writable(forest.cover)[node] = cover.at(own);
      double* const leaf = writable(forest.values_of(Word(node)));
      for (Word i = 0; i < forest.leaf_width; ++i) {
        leaf[i] = is_split ? 0 : value.at(own, value_columns[i]) * scale;
      }
    }
    for (long long node = root + size; sums_covers && node-- > root;) {
      if (forest.is_leaf(Word(node))) continue;
      writable(forest.cover)[node] =
          forest.cover[forest.left[node]] + forest.cover[forest.right[node]];
    }
  };
  for_runs_of_trees(forest, n_threads, [&](Size begin, Size end) {
    for (Size tree = begin; tree < end; ++tree) join(tree);
  });
}
