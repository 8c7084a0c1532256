/* Finds the out-of-band buffers that share a segment. Tensors whose memory overlaps, as that of
 * tied weights does, become one segment, and so travel once and still overlap on arrival. Other
 * buffers stay apart: pandas, for one, shares memory between objects that are independent.
 *
 * A message is the pickle alone; or the pickle, the memory, and a table. The table is empty if each
 * buffer is a segment, in order. Otherwise it has a `location` for each. _pickling.py reads it. */
#include "python/native/pickle_segments.h"

#include "common/base/memory.h"
#include "python/native/buffers.h"
#include "python/native/hooks.h"

/* The largest alignment of any dtype. Buffers that share a segment keep their offsets modulo this.
 */
static const uintptr_t element_alignment = 16;

typedef struct location {
  uint64_t segment; /* not counting the pickle */
  uint64_t offset;
  uint64_t size;
} location;

/* One buffer. Those that overlap are a group, which the one with the lowest address describes. */
typedef struct extent {
  char *start;
  size_t size;
  struct extent *group;
  char *group_start;
  char *group_end;
  bool lent;
  bool of_tensor;
  Py_ssize_t segment; /* its index in the message; 0 until it has one */
} extent;

/* Returns whether any buffer is lent, or -1 on failure. */
static int read_extents(PyObject *buffers, extent *extents, size_t count) {
  int lending = 0;
  bool any_lent = false;
  for (size_t i = 0; i < count; i++) {
    Py_buffer view;
    if (PyObject_GetBuffer(PyList_GetItem(buffers, (Py_ssize_t)i), &view, PyBUF_ANY_CONTIGUOUS) !=
        0) {
      return -1;
    }
    lending += (view.obj == py_hooks.BEGIN) - (view.obj == py_hooks.END);
    extent *each = &extents[i];
    *each = (extent){view.buf,
                     (size_t)view.len,
                     each,
                     view.buf,
                     (char *)view.buf + view.len,
                     .lent = lending > 0,
                     .of_tensor = py_is_tensor_memory(view.obj)};
    any_lent |= each->lent && each->size > 0;
    PyBuffer_Release(&view); /* the list's PickleBuffer has one of its own */
  }
  return any_lent;
}

static int by_address(const void *left, const void *right) {
  uintptr_t first = (uintptr_t)(*(extent *const *)left)->start;
  uintptr_t second = (uintptr_t)(*(extent *const *)right)->start;
  return (first > second) - (first < second);
}

/* `sorted` has room for a pointer to each. Returns whether any overlap. */
static bool find_groups(extent *extents, size_t count, extent **sorted) {
  size_t filled = 0;
  for (size_t i = 0; i < count; i++) {
    if (extents[i].of_tensor && extents[i].size > 0) {
      sorted[filled++] = &extents[i];
    }
  }
  qsort((void *)sorted, filled, sizeof(extent *), by_address);
  bool any = false;
  for (size_t i = 1; i < filled; i++) {
    extent *group = sorted[i - 1]->group;
    extent *each = sorted[i];
    if ((uintptr_t)each->start < (uintptr_t)group->group_end) {
      each->group = group;
      if (each->start != group->start) {
        group->group_start = group->start - ((uintptr_t)group->start % element_alignment);
      }
      group->group_end = RW_MAX(group->group_end, each->group_end);
      group->lent &= each->lent;
      any = true;
    }
  }
  return any;
}

static bool append(PyObject *list, PyObject *taken) {
  bool appended = taken != NULL && PyList_Append(list, taken) == 0;
  Py_XDECREF(taken);
  return appended;
}

static bool add_memory(PyObject *segments, PyObject *buffers, extent *extents, size_t count,
                       location *table, bool copy_unless_lent) {
  for (size_t i = 0; i < count; i++) {
    extent *group = extents[i].group;
    Py_ssize_t size = group->group_end - group->group_start;
    if (group->segment == 0) {
      group->segment = PyList_Size(segments);
      if (!append(segments, copy_unless_lent && !group->lent
                                ? py_memory_copy(group->group_start, (size_t)size)
                                : py_memory_new(group->group_start, size, buffers))) {
        return false;
      }
    }
    table[i] = (location){(uint64_t)group->segment - 1,
                          (uint64_t)(extents[i].start - group->group_start), extents[i].size};
  }
  return true;
}

PyObject *py_message_segments(PyObject *pickle, PyObject *buffers, bool *lent) {
  PyObject *segments = Py_BuildValue("[O]", pickle);
  size_t count = (size_t)PyList_Size(buffers);
  if (segments == NULL || count == 0) {
    return segments;
  }
  extent *extents = calloc(count, sizeof *extents);
  extent **sorted = (extent **)calloc(count, sizeof(extent *));
  location *table = calloc(count, sizeof *table);
  int any_lent = -1;
  if (extents == NULL || sorted == NULL || table == NULL) {
    PyErr_NoMemory();
  } else {
    any_lent = read_extents(buffers, extents, count);
  }
  bool overlap = any_lent >= 0 && find_groups(extents, count, sorted);
  if (lent != NULL) {
    *lent = any_lent > 0;
  }
  if (any_lent < 0 ||
      !add_memory(segments, buffers, extents, count, table, lent != NULL && *lent) ||
      !append(segments, PyBytes_FromStringAndSize(
                            (char *)table, overlap ? (Py_ssize_t)(count * sizeof *table) : 0))) {
    Py_CLEAR(segments);
  }
  free(extents);
  free((void *)sorted);
  free(table);
  return segments;
}
