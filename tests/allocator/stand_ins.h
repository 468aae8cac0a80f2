// What the stand-ins for the CUDA driver and for torch's allocator offer each other and the tests.
#include <stddef.h>
#include <stdint.h>

#define MIB (1L << 20)
enum { PAGE = 20 << 20, FABRIC = 8, FILE_DESCRIPTOR = 1 };

typedef struct {
  int type, handle_types, location, id;
  void *windows;
  uint64_t flags;
} Properties;

extern struct driver {
  _Atomic long size, used[2], pinned, pins, synchronized, integrated, other_address, cannot_pin;
} driver;
extern _Atomic long flushes;

int cudaMalloc(void **, size_t), cudaFree(void *), cudaGetLastError(void), cudaSetDevice(int);
int cuMemCreate(uint64_t *, size_t, const Properties *, uint64_t), cuMemRelease(uint64_t);
int cuMemMap(uintptr_t, size_t, size_t, uint64_t, uint64_t), cuMemUnmap(uintptr_t, size_t);

// Each gives 0 in the place of torch's error.
uintptr_t empty_segment(long size), empty_pages(long size), convolution_workspace(long size), convolution_result(long);
void free_segment(uintptr_t), free_pages(uintptr_t, long size), cache_segment(uintptr_t);
