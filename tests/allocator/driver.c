// A stand-in for the CUDA runtime and driver, with two GPUs. It aborts on a call that the real one would not survive.
#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "stand_ins.h"

typedef struct {
  long size, device, is_host;
} Allocation;

struct driver driver = {.size = 100 * MIB};
static __thread int error, current;

static Allocation *allocate(long size, int device) {
  if (device >= 0 && atomic_fetch_add(&driver.used[device], size) + size > driver.size) {
    driver.used[device] -= size;
    return NULL;
  }
  if (device < 0) driver.pinned += size, driver.pins++;
  Allocation *made = malloc(sizeof *made);
  *made = (Allocation){size, device, device < 0};
  return made;
}

static int release(Allocation *allocation) {
  *(allocation->is_host ? &driver.pinned : &driver.used[allocation->device]) -= allocation->size;
  free(allocation);
  return 0;
}

int cudaMalloc(void **at, size_t size) { return (*at = allocate(size, current)) ? 0 : (error = 2); }
int cudaFree(void *at) { return release(at); }
int cudaGetDevice(int *device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, 0; }
int cudaDeviceSynchronize(void) { return driver.synchronized |= 1 << current, 0; }
int cudaMemGetInfo(size_t *room, size_t *total) { return *room = (*total = driver.size) - driver.used[current], 0; }

int cudaGetLastError(void) {
  int last = error;
  error = 0;
  return last;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  assert(device < 2);
  *value = attribute == 18 ? driver.integrated : -1;
  return 0;
}

int cudaHostRegister(void *at, size_t size, unsigned flags) {
  assert(flags == 3);
  if (driver.cannot_pin) return error = 2;
  ((long *)at)[0] = size;
  return driver.pinned += size, driver.pins++, 0;
}

int cudaHostUnregister(void *at) { return driver.pinned -= ((long *)at)[0], 0; }

int cudaHostGetDevicePointer(void **found, void *at, unsigned flags) {
  return *found = (char *)at + driver.other_address, flags;
}

int cuMemCreate(uint64_t *page, size_t size, const Properties *wanted, uint64_t flags) {
  if (wanted->handle_types == FABRIC) return 800;
  assert(!flags && wanted->id >= 0 && (wanted->location == 1 || !wanted->handle_types));
  return (*page = (uintptr_t)allocate(size, wanted->location == 1 ? wanted->id : -1)) ? 0 : 2;
}

int cuMemRelease(uint64_t page) { return release((Allocation *)page); }
int cuMemUnmap(uintptr_t at, size_t size) { return !at || !size; }

int cuMemMap(uintptr_t at, size_t size, size_t offset, uint64_t page, uint64_t flags) {
  assert(at && !offset && !flags && ((Allocation *)page)->size == (long)size);
  return 0;
}
