// A stand-in for libc10_cuda: it makes the calls of torch's caching allocator, in their order.
#include <assert.h>
#include <stdatomic.h>

#include "stand_ins.h"

typedef struct {
  void *other[3];
  int (*release)(uint64_t), (*map)(uintptr_t, size_t, size_t, uint64_t, uint64_t), (*unmap)(uintptr_t, size_t);
  int (*create)(uint64_t *, size_t, const Properties *, uint64_t);
  void *more[9];
} Table;

_Atomic long flushes;
static _Atomic uintptr_t cached, next_address = 1L << 50;
static _Atomic int handle_type;
static __thread uint64_t handles[1024];

Table *table(void) __asm__("_ZN3c104cuda9DriverAPI3getEv");
Table *table(void) {
  static Table functions = {.release = cuMemRelease, .map = cuMemMap, .unmap = cuMemUnmap, .create = cuMemCreate};
  return &functions;
}

void free_segment(uintptr_t at) { assert(!cudaFree((void *)at)); }
void cache_segment(uintptr_t at) { cached = at; }

static uintptr_t try_segment(long size) {
  void *at;
  if (!cudaMalloc(&at, size)) return (uintptr_t)at;
  cudaGetLastError();
  return 0;
}

static uintptr_t try_pages(long size) {
  int is_probe = !handle_type, count = size / PAGE;
  Properties wanted = {.type = 1, .location = 1, .handle_types = is_probe ? FABRIC : handle_type};
  for (int i = 0; i < count; i++) {
    int error = table()->create(&handles[i], PAGE, &wanted, 0);
    if (is_probe) handle_type = error > 2 ? FILE_DESCRIPTOR : FABRIC;
    if (error > 2) return is_probe ? try_pages(size) : 0;
    while (error && i--) assert(!table()->release(handles[i]));
    if (error) return 0;
  }
  uintptr_t at = atomic_fetch_add(&next_address, size);
  for (int i = 0; i < count; i++) assert(!table()->map(at + (long)i * PAGE, PAGE, 0, handles[i], 0));
  return at;
}

// Only those that this thread has got last.
void free_pages(uintptr_t at, long size) {
  for (int i = 0; i < size / PAGE; i++)
    assert(!table()->unmap(at + (long)i * PAGE, PAGE) && !table()->release(handles[i]));
}

static uintptr_t allocate(uintptr_t (*attempt)(long), long size) {
  assert(!cudaGetLastError());
  uintptr_t at = attempt(size);
  if (at) return at;
  flushes++;
  if ((at = atomic_exchange(&cached, 0))) free_segment(at);
  assert(!cudaGetLastError());
  return attempt(size);
}

uintptr_t empty_segment(long size) { return allocate(try_segment, size); }
uintptr_t empty_pages(long size) { return allocate(try_pages, size); }
uintptr_t convolution_workspace(long size) { return allocate(try_segment, size); }
uintptr_t convolution_result(long size) { return empty_segment(size); }
