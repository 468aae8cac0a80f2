// Gives torch's CUDA allocator pinned host memory where the driver, or the user's cap, refuses it.
//
// `attach` redirects the calls that libc10_cuda makes to the driver. torch holds its allocator's lock during them, so
// nothing here may wait for Python. Nor is our own lock held across a call to the driver, which may wait for a GPU.
// native.py mirrors `struct state` and the exported functions.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define MIB (1L << 20)

enum { DEVICES = 64, GAUGES = 32 };
enum { OUT_OF_MEMORY = 2, INTEGRATED = 18, HOST_NUMA_ID = 134, PORTABLE_AND_MAPPED = 3 };  // CUDA's numbers
enum { POPULATE_WRITE = 23 };  // from Linux 5.14
enum { HALF_OF_FREE = -1, NO_OWN_LIMIT = -2, AUTOGRAD_THREADS = 0 };
enum mode { USUAL, GPU_ONLY, WORKSPACES_TOO, HOST_ONLY };

EXPORT struct state {
  _Atomic int64_t limit;         // of host memory, for a thread without one of its own
  _Atomic int64_t ranks;         // that share the host
  _Atomic int64_t reserve;       // the GPU memory that is left to kernels and libraries
  _Atomic int64_t buffers;       // pinned by Python, under the same limit
  _Atomic int64_t pinned;        // by this file, spare or not
  _Atomic int64_t short_gpus;    // a bit for each that has overflowed, and keeps the reserve until Python clears this
  _Atomic int64_t cramped;       // a bit for each that had less than the reserve free when it overflowed
  _Atomic int64_t pages_missed;  // the calls of expandable segments could not be found
  _Atomic int64_t cap[DEVICES], on_device[DEVICES], on_host[DEVICES];
  _Atomic int64_t peak[DEVICES];  // of both together, since Python last set it
} state;

typedef struct {  // CUmemAllocationProp
  int type, handle_types, location, id;
  void *windows;
  uint64_t flags;
} PageProperties;

static struct {
  int (*malloc)(void **, size_t), (*free)(void *), (*last_error)(void), (*synchronize)(void);
  int (*get_device)(int *), (*set_device)(int), (*attribute)(int *, int, int), (*memory_info)(size_t *, size_t *);
  int (*pin)(void *, size_t, unsigned), (*unpin)(void *), (*device_pointer)(void **, void *, unsigned);
  void **(*driver_table)(void);
  int (*create)(uint64_t *, size_t, const PageProperties *, uint64_t), (*release)(uint64_t);
  int (*map)(uintptr_t, size_t, size_t, uint64_t, uint64_t), (*unmap)(uintptr_t, size_t);
} cuda;

// Tables

typedef struct {
  uintptr_t key;  // an address, or a thread
  int64_t size;
  int device;
  int64_t pinned;  // the whole length of a host segment
  uint64_t page;   // the handle of a host page
} Entry;

typedef struct {
  Entry *entries;
  size_t count, capacity;
} Table;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Table on_device, on_host, spare, limits, overflows;

static Entry *find(Table *table, uintptr_t first, size_t span) {
  for (size_t i = table->count; i--;)
    if (table->entries[i].key - first < span) return &table->entries[i];
  return NULL;
}

static bool append(Table *table, Entry entry) {
  if (table->count == table->capacity) {
    Entry *larger = realloc(table->entries, (2 * table->capacity + 64) * sizeof entry);
    if (!larger) return false;
    table->entries = larger, table->capacity = 2 * table->capacity + 64;
  }
  table->entries[table->count++] = entry;
  return true;
}

static bool put(Table *table, Entry entry) {
  pthread_mutex_lock(&lock);
  bool added = append(table, entry);
  pthread_mutex_unlock(&lock);
  return added;
}

static bool pop(Table *table, uintptr_t first, size_t span, Entry *found) {
  pthread_mutex_lock(&lock);
  Entry *entry = find(table, first, span);
  if (entry) *found = *entry, *entry = table->entries[--table->count];
  pthread_mutex_unlock(&lock);
  return entry;
}

// Limits

static struct {  // The host has `base + scale * (the sum of these fields of a file)` bytes free, or less.
  char *path, *fields;
  int64_t base, scale;
} gauges[GAUGES];
static int gauge_count;

static __thread struct {
  enum mode mode;
  enum { FIRST_ATTEMPT, HASTY_ATTEMPT, REFUSED, SECOND_ATTEMPT } stage;
  int64_t limit;              // during a hasty or a second attempt
  int device;                 // of the pages below
  int64_t created, promised;  // the bytes of device pages and of host pages that are yet to be mapped
} self;

static int64_t host_free(void) {
  int64_t least = INT64_MAX;
  for (int i = 0; i < gauge_count; i++) {
    FILE *file = fopen(gauges[i].path, "re");
    if (!file) continue;
    char line[256], name[64], spaced[68];
    long long number, left = gauges[i].base;
    while (fgets(line, sizeof line, file))
      if (sscanf(line, "%63s %lld", name, &number) == 2 && snprintf(spaced, sizeof spaced, " %s ", name) > 0)
        left += strstr(gauges[i].fields, spaced) ? gauges[i].scale * number : 0;
    fclose(file);
    least = left < least ? left : least;
  }
  return least == INT64_MAX ? 0 : least;
}

// Counts `size` more bytes as pinned, if the limit allows. Even a size that the user gave leaves the host an eighth.
static bool claim(int64_t size, int64_t limit) {
  int64_t share = (host_free() + state.pinned + state.buffers) / (state.ranks ? state.ranks : 1);
  int64_t most = limit == HALF_OF_FREE ? share / 2 : limit < share / 8 * 7 ? limit : share / 8 * 7;
  if (atomic_fetch_add(&state.pinned, size) + size + state.buffers <= most) return true;
  state.pinned -= size;
  return false;
}

static bool is_autograd_thread(void) {
  char name[16] = "";
  return !prctl(PR_GET_NAME, name) && !strncmp(name, "pt_autograd", 11);
}

static uintptr_t this_thread(void) { return is_autograd_thread() ? AUTOGRAD_THREADS : (uintptr_t)pthread_self(); }

static int64_t thread_limit(void) {
  uintptr_t thread = this_thread();
  pthread_mutex_lock(&lock);
  Entry *own = find(&limits, thread, 1);
  int64_t limit = own ? own->size : state.limit;
  pthread_mutex_unlock(&lock);
  return limit;
}

// A convolution is many times slower with its workspace in host memory. Refused, torch picks a leaner engine.
static bool is_for_a_workspace(void) {
  void *frames[32];
  Dl_info found;
  for (int i = 0, count = backtrace(frames, 32); i < count; i++) {
    const char *name = dladdr(frames[i], &found) && found.dli_sname ? found.dli_sname : "";
    if (strstr(name, "empty_") || strstr(name, "resize") || strstr(name, "Blas")) return false;
    if (strstr(name, "convolution")) return true;
  }
  return false;
}

static bool is_integrated(int device) {
  int shares = 0;
  return cuda.attribute(&shares, INTEGRATED, device) || shares;
}

static bool leaves_the_reserve(int64_t size) {
  size_t room, total;
  return cuda.memory_info(&room, &total) || (int64_t)room >= size + state.reserve;
}

// Telling Python

static struct {
  int (*add_pending_call)(int (*)(void *), void *);
  int (*on_main_thread)(void *);
  void *argument;
  void (*_Atomic on_new_thread)(void);
  uintptr_t main_thread;
} python;
static _Atomic bool is_queued;

static int run_on_main_thread(void *argument) {
  is_queued = false;
  return python.on_main_thread(argument);
}

static void *run_on_new_thread(void *unused) {
  void (*callback)(void) = python.on_new_thread;
  if (callback) callback();
  return unused;
}

static void note_overflow(int device, int64_t size) {
  state.short_gpus |= (uint64_t)1 << device;
  if (self.mode == HOST_ONLY) return;
  if (!leaves_the_reserve(0)) state.cramped |= (uint64_t)1 << device;
  uintptr_t thread = this_thread();
  pthread_mutex_lock(&lock);
  Entry *known = find(&overflows, thread, 1);
  if (known) known->size += size;
  else append(&overflows, (Entry){.key = thread, .size = size});
  pthread_mutex_unlock(&lock);
  if (!python.on_new_thread) return;
  if (!atomic_exchange(&is_queued, true) && python.add_pending_call(run_on_main_thread, python.argument))
    is_queued = false;
  pthread_t helper;  // Python runs pending calls on its main thread only, which may be waiting for this one
  if (!known && thread != AUTOGRAD_THREADS && thread != python.main_thread)
    if (!pthread_create(&helper, NULL, run_on_new_thread, NULL)) pthread_detach(helper);
}

// Host memory. Pinning is slow, so what torch frees is kept as spare until Python drops it.

EXPORT void unpin_memory(void *at, int64_t size) {
  if (cuda.unpin(at)) cuda.last_error();
  munmap(at, size);
}

static void unpin(Entry entry) {
  if (entry.page) cuda.release(entry.page);
  else unpin_memory((void *)entry.key, entry.pinned);
  state.pinned -= entry.pinned;
}

EXPORT void drop_spare(void) {
  for (Entry entry; pop(&spare, 0, SIZE_MAX, &entry);) unpin(entry);
}

// The smallest that has at least `size` bytes, and at most `most`.
static bool take_spare(int64_t size, int64_t most, bool is_page, Entry *found) {
  pthread_mutex_lock(&lock);
  Entry *best = NULL;
  for (size_t i = 0; i < spare.count; i++) {
    Entry *each = &spare.entries[i];
    bool fits = each->pinned >= size && each->pinned <= most;
    if (fits && !each->page == !is_page && (!best || each->pinned < best->pinned)) best = each;
  }
  if (best) *found = *best, *best = spare.entries[--spare.count];
  pthread_mutex_unlock(&lock);
  return best;
}

// At least `*size` bytes, which is set to how many there are. They count as if they came from `pin_memory`.
EXPORT void *give_spare_away(int64_t *size) {
  Entry entry;
  if (!take_spare(*size, INT64_MAX, false, &entry)) return NULL;
  state.pinned -= *size = entry.pinned;
  return (void *)entry.key;
}

static bool claim_or_drop_spare(int64_t size) {
  return claim(size, self.limit) || (drop_spare(), claim(size, self.limit));
}

// Spare memory counts against the limit already, but this thread's limit may be lower than the last user's.
static bool may_use_spare(void) { return self.limit == HALF_OF_FREE || state.pinned + state.buffers <= self.limit; }

static void *populate(void *part) {
  madvise((void *)((Entry *)part)->key, ((Entry *)part)->size, POPULATE_WRITE);
  return NULL;
}

// Pinning would have the kernel clear page after page in one thread. It still does so for whatever is left out here.
static void populate_in_threads(uintptr_t at, int64_t size) {
  enum { THREADS = 8 };
  pthread_t threads[THREADS];
  Entry parts[THREADS];
  int64_t each = size / THREADS / (2 * MIB) * (2 * MIB);
  int count = 0;
  for (; each && count < THREADS; count++) {
    parts[count] = (Entry){.key = at + count * each, .size = each};
    if (pthread_create(&threads[count], NULL, populate, &parts[count])) break;
  }
  while (count--) pthread_join(threads[count], NULL);
}

// Counting it against a limit is up to the caller.
EXPORT void *pin_memory(int64_t size) {
  void *at = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *for_kernels = NULL;
  if (at == MAP_FAILED) return NULL;
  madvise(at, size, MADV_HUGEPAGE);
  madvise(at, size, MADV_DONTFORK);  // or a fork would copy it, since it is pinned
  populate_in_threads((uintptr_t)at, size);
  bool is_pinned = !cuda.pin(at, size, PORTABLE_AND_MAPPED);
  // Under WSL2 a kernel may know it by another address, which torch could not free.
  if (is_pinned && !cuda.device_pointer(&for_kernels, at, 0) && for_kernels == at) return at;
  if (is_pinned) cuda.unpin(at);
  cuda.last_error();
  munmap(at, size);
  return NULL;
}

static void note_peak(int device) {
  int64_t held = state.on_device[device] + state.on_host[device];
  if (held > state.peak[device]) state.peak[device] = held;
}

static bool hand_out(Entry entry, int device, int64_t size) {
  entry.size = size, entry.device = device;
  if (!put(&on_host, entry)) return false;
  state.on_host[device] += size;
  note_peak(device);
  note_overflow(device, size);
  return true;
}

static void take_back(Entry entry) {
  state.on_host[entry.device] -= entry.size;
  if (!state.limit || !put(&spare, entry)) unpin(entry);
}

// The two attempts. After the first refusal torch empties its cache, and asks again.

enum source { NOWHERE, GPU, GPU_THEN_HOST, HOST, HOST_THEN_GPU };

static _Atomic int64_t emptied_in_vain[DEVICES];  // when torch's cache last was, in milliseconds

static int64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int64_t limit_for(int device, int64_t size) {
  bool stays = self.mode == GPU_ONLY || (self.mode == USUAL && size > 2 * MIB && is_for_a_workspace());
  return stays || is_integrated(device) ? 0 : thread_limit();
}

static enum source choose(int device, int64_t size) {
  // Emptying the cache waits for the GPU. While tensor after tensor overflows, once in a while is enough. But a segment
  // for small tensors would serve many busy ones, and a large tensor is worth the wait, even one that comes in pages.
  bool is_medium = size > 2 * MIB && self.promised + size <= 64 * MIB;
  bool is_hasty = state.on_host[device] && is_medium && milliseconds() < emptied_in_vain[device] + 500;
  bool is_second = self.stage == REFUSED || self.mode == HOST_ONLY;
  if (is_second || (self.stage == FIRST_ATTEMPT && is_hasty))
    self.stage = is_second ? SECOND_ATTEMPT : HASTY_ATTEMPT, self.limit = limit_for(device, size);
  bool has_host = (self.stage == SECOND_ATTEMPT || (self.stage == HASTY_ATTEMPT && is_medium)) && self.limit;
  bool is_capped = state.cap[device] && state.on_device[device] + self.created + size > state.cap[device];
  if (is_capped || self.mode == HOST_ONLY) return has_host ? HOST : NOWHERE;
  if ((state.short_gpus >> device & 1) && thread_limit() && !leaves_the_reserve(size))
    return !has_host ? NOWHERE : self.stage == SECOND_ATTEMPT ? HOST_THEN_GPU : HOST;
  return has_host ? GPU_THEN_HOST : GPU;
}

static void note_served(int device) {
  if (self.stage == SECOND_ATTEMPT && self.mode != HOST_ONLY) emptied_in_vain[device] = milliseconds();
}

static int refuse(void) {
  self.stage = self.stage != SECOND_ATTEMPT && self.mode != GPU_ONLY && thread_limit() ? REFUSED : FIRST_ATTEMPT;
  return OUT_OF_MEMORY;
}

// torch calls this as each attempt begins. An attempt of an expandable segment asks for many pages.
static int on_last_error(void) {
  if (self.stage != REFUSED) self.stage = FIRST_ATTEMPT;
  return cuda.last_error();
}

EXPORT void note_segment(uintptr_t at, int64_t size, int device) {
  pthread_mutex_lock(&lock);
  if (!find(&on_device, at, 1) && append(&on_device, (Entry){.key = at, .size = size, .device = device}))
    state.on_device[device] += size;
  note_peak(device);
  pthread_mutex_unlock(&lock);
}

static void forget_segments(uintptr_t first, size_t span) {
  for (Entry entry; pop(&on_device, first, span, &entry);) state.on_device[entry.device] -= entry.size;
}

// Plain segments

static int segment_on_gpu(void **at, int64_t size, int device) {
  int error = cuda.malloc(at, size);
  if (!error) note_segment((uintptr_t)*at, size, device);
  return error;
}

static int segment_on_host(void **at, int64_t size, int device) {
  Entry entry;
  if (!(may_use_spare() && take_spare(size, size + size / 2, false, &entry))) {
    if (!claim_or_drop_spare(size)) return OUT_OF_MEMORY;
    entry = (Entry){.key = (uintptr_t)pin_memory(size), .pinned = size};
    if (!entry.key) {
      state.pinned -= size;
      return OUT_OF_MEMORY;
    }
  }
  cuda.last_error();  // of the refusal, which the next launch would take for its own
  if (!hand_out(entry, device, size)) return unpin(entry), OUT_OF_MEMORY;
  *at = (void *)entry.key;
  note_served(device);
  return 0;
}

static int on_malloc(void **at, size_t size) {
  int device, error = OUT_OF_MEMORY;
  if (!size || size > INT64_MAX / 4 || cuda.get_device(&device) || device >= DEVICES) return cuda.malloc(at, size);
  enum source source = choose(device, size);
  if (source == GPU || source == GPU_THEN_HOST) error = segment_on_gpu(at, size, device);
  if (error == OUT_OF_MEMORY && source >= GPU_THEN_HOST) error = segment_on_host(at, size, device);
  if (error == OUT_OF_MEMORY && source == HOST_THEN_GPU) error = segment_on_gpu(at, size, device);
  if (error == OUT_OF_MEMORY) return refuse();
  self.stage = FIRST_ATTEMPT;
  return error;
}

static int on_free(void *at) {
  Entry entry;
  if (!pop(&on_host, (uintptr_t)at, 1, &entry)) return forget_segments((uintptr_t)at, 1), cuda.free(at);
  int current = entry.device;
  cuda.get_device(&current);
  if (current != entry.device) cuda.set_device(entry.device);
  int error = cuda.synchronize();  // as cudaFree does: a kernel may still use it
  if (current != entry.device) cuda.set_device(current);
  take_back(entry);
  return error;
}

// Expandable segments. torch creates all the pages of a request, and then maps them. Host pages are only promised at
// first, under the handle of a stand-in, so that a request beyond the limit fails before anything has been pinned.

static _Atomic uint64_t stand_in;

static int create_host_page(uint64_t *page, int64_t size, int device) {
  int node = 0;
  if (cuda.attribute(&node, HOST_NUMA_ID, device)) cuda.last_error();
  return cuda.create(page, size, &(PageProperties){.type = 1, .location = 3, .id = node < 0 ? 0 : node}, 0);
}

static int64_t spare_pages(int64_t size) {
  int64_t found = 0;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < spare.count; i++) found += spare.entries[i].page && spare.entries[i].pinned == size ? size : 0;
  pthread_mutex_unlock(&lock);
  return found;
}

static int page_on_gpu(uint64_t *page, int64_t size, const PageProperties *wanted, uint64_t flags) {
  int error = cuda.create(page, size, wanted, flags);
  self.created += error ? 0 : size;
  return error;
}

static int page_on_host(uint64_t *page, int64_t size, int device) {
  uint64_t made;
  if (!stand_in && !create_host_page(&made, 2 * MIB, device)) stand_in = made;
  if (!stand_in) return OUT_OF_MEMORY;
  if (!(may_use_spare() && spare_pages(size) >= self.promised + size)) {
    if (!claim_or_drop_spare(self.promised + size)) return OUT_OF_MEMORY;
    state.pinned -= self.promised + size;
  }
  self.promised += size, *page = stand_in;
  note_served(device);
  return 0;
}

// torch learns from its first request which kind of handle the driver supports, so only the driver may answer that.
static int try_handle_types(int64_t size, const PageProperties *wanted, uint64_t flags) {
  static _Atomic int supported;
  uint64_t page;
  if (!(wanted->handle_types & ~supported)) return 0;
  int error = cuda.create(&page, size, wanted, flags);
  if (error && error != OUT_OF_MEMORY) return error;
  supported |= wanted->handle_types;
  return error ? 0 : cuda.release(page);
}

static int on_create(uint64_t *page, size_t size, const PageProperties *wanted, uint64_t flags) {
  int device = self.device = wanted->id, error = OUT_OF_MEMORY, unsupported;
  if (wanted->location != 1 || device >= DEVICES) return cuda.create(page, size, wanted, flags);
  if ((unsupported = try_handle_types(size, wanted, flags))) return unsupported;
  enum source source = choose(device, size);
  if (source == GPU || source == GPU_THEN_HOST) error = page_on_gpu(page, size, wanted, flags);
  if (error == OUT_OF_MEMORY && source >= GPU_THEN_HOST) error = page_on_host(page, size, device);
  if (error == OUT_OF_MEMORY && source == HOST_THEN_GPU) error = page_on_gpu(page, size, wanted, flags);
  return error == OUT_OF_MEMORY ? refuse() : error;
}

static int on_map(uintptr_t at, size_t size, size_t offset, uint64_t page, uint64_t flags) {
  if (!page || page != stand_in) {
    if (self.created >= (int64_t)size) self.created -= size, note_segment(at, size, self.device);
    return cuda.map(at, size, offset, page, flags);
  }
  Entry entry = {.pinned = size};
  self.promised -= size;
  if (!take_spare(size, size, true, &entry)) {
    if (create_host_page(&entry.page, size, self.device)) return self.promised = self.created = 0, OUT_OF_MEMORY;
    state.pinned += size;
  }
  entry.key = at;
  int error = cuda.map(at, size, offset, entry.page, flags);
  if (error || !hand_out(entry, self.device, size)) unpin(entry);
  return error;
}

static int on_unmap(uintptr_t at, size_t size) {
  int error = cuda.unmap(at, size);
  forget_segments(at, size);
  for (Entry entry; pop(&on_host, at, size, &entry);) take_back(entry);
  return error;
}

static int on_release(uint64_t page) {
  self.created = self.promised = 0;  // if there were any, their request has failed
  return page && page == stand_in ? 0 : cuda.release(page);
}

// torch keeps the driver's functions in a table, which it fills at the first use.
static void **table_to_redirect;

static void redirect_table(void) {
  enum { CALLS = 4, NEAR_THE_START = 16 };
  const char *names[CALLS] = {"cuMemRelease", "cuMemUnmap", "cuMemMap", "cuMemCreate"};
  void *ours[CALLS] = {on_release, on_unmap, on_map, on_create}, **slots[CALLS] = {0};
  void *theirs[CALLS] = {&cuda.release, &cuda.unmap, &cuda.map, &cuda.create};
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  for (int i = 0; i < CALLS; i++) {
    void *function = driver ? dlsym(driver, names[i]) : NULL;
    for (int k = 0; function && k < NEAR_THE_START && !slots[i]; k++)
      if (table_to_redirect[k] == function) slots[i] = &table_to_redirect[k];
    state.pages_missed |= !slots[i];
  }
  for (int i = 0; i < CALLS && !state.pages_missed; i++) memcpy(theirs[i], slots[i], sizeof(void *));
  for (int i = 0; i < CALLS && !state.pages_missed; i++) __atomic_store_n(slots[i], ours[i], __ATOMIC_RELEASE);
}

static void **on_driver_table(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  void **table = cuda.driver_table();
  __atomic_store_n(&table_to_redirect, table, __ATOMIC_RELEASE);
  pthread_once(&once, redirect_table);
  return table;
}

// Redirecting a library's calls, by its relocations

typedef struct {
  uintptr_t base, read_only, read_only_end;
  const ElfW(Dyn) *dynamic;
} Library;

static int read_headers(struct dl_phdr_info *info, size_t size, void *data) {
  Library *library = data;
  (void)size;
  if (info->dlpi_addr != library->base) return 0;
  for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++)
    if (header->p_type == PT_GNU_RELRO) {
      library->read_only = library->base + header->p_vaddr;
      library->read_only_end = library->read_only + header->p_memsz;
    }
  return 1;
}

static void **slot_of(const Library *library, const char *name) {
  uintptr_t values[DT_NUM] = {0};
  for (const ElfW(Dyn) *entry = library->dynamic; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_ptr;
#define ADDRESS(tag) (values[tag] + (values[tag] < library->base ? library->base : 0))  // glibc has added it already
  const ElfW(Sym) *symbols = (void *)ADDRESS(DT_SYMTAB);
  const int tags[2][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
  for (int i = 0; i < 2; i++) {
    const ElfW(Rela) *relocations = (void *)ADDRESS(tags[i][0]);
    for (size_t k = 0; k < values[tags[i][1]] / sizeof *relocations; k++)
      if (!strcmp((char *)ADDRESS(DT_STRTAB) + symbols[ELF64_R_SYM(relocations[k].r_info)].st_name, name))
        return (void **)(library->base + relocations[k].r_offset);
  }
  return NULL;
}

static bool write_slot(const Library *library, void **slot, void *value) {
  uintptr_t length = sysconf(_SC_PAGESIZE), page = (uintptr_t)slot & -length;
  bool is_protected = page >= (library->read_only & -length) && page < (library->read_only_end & -length);
  if (is_protected && mprotect((void *)page, length, PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(slot, value, __ATOMIC_RELEASE);
  return !is_protected || !mprotect((void *)page, length, PROT_READ);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork(void) { pthread_mutex_unlock(&lock); }

static void in_forked_child(void) {  // which has none of the pinned memory, and cannot use CUDA
  on_device.count = on_host.count = spare.count = overflows.count = 0;
  for (int i = 0; i < DEVICES; i++) state.on_host[i] = 0;
  state.pinned = state.short_gpus = state.cramped = 0;
  after_fork();
}

// Returns NULL, or else the name of what is not as expected. Call it once.
EXPORT const char *attach(const char *path) {
  const struct {
    const char *name;
    void *theirs, *ours;
  } calls[] = {
      {"cudaGetDevice", &cuda.get_device, NULL},
      {"cudaSetDevice", &cuda.set_device, NULL},
      {"cudaDeviceSynchronize", &cuda.synchronize, NULL},
      {"cudaDeviceGetAttribute", &cuda.attribute, NULL},
      {"cudaMemGetInfo", &cuda.memory_info, NULL},
      {"cudaHostRegister", &cuda.pin, NULL},
      {"cudaHostUnregister", &cuda.unpin, NULL},
      {"cudaHostGetDevicePointer", &cuda.device_pointer, NULL},
      {"cudaGetLastError", &cuda.last_error, on_last_error},
      {"cudaFree", &cuda.free, on_free},
      {"_ZN3c104cuda9DriverAPI3getEv", &cuda.driver_table, on_driver_table},
      {"cudaMalloc", &cuda.malloc, on_malloc},
  };
  enum { CALLS = sizeof calls / sizeof *calls };
  struct link_map *map;
  void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD), **slots[CALLS];
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &map)) return path;
  Library library = {.base = map->l_addr, .dynamic = map->l_ld};
  dl_iterate_phdr(read_headers, &library);
  for (int i = 0; i < CALLS; i++) {
    // Whatever the slot holds is called in turn, be it another tool's hook. One that is unbound leads back inside.
    Dl_info found;
    slots[i] = slot_of(&library, calls[i].name);
    bool is_bound = slots[i] && !(dladdr(*slots[i], &found) && (uintptr_t)found.dli_fbase == library.base);
    void *function = is_bound ? *slots[i] : dlsym(handle, calls[i].name);
    if (!function || (calls[i].ours && !slots[i])) return calls[i].name;
    memcpy(calls[i].theirs, &function, sizeof function);
  }
  pthread_atfork(before_fork, after_fork, in_forked_child);
  for (int i = 0; i < CALLS; i++)
    if (calls[i].ours && !write_slot(&library, slots[i], calls[i].ours)) return calls[i].name;
  return NULL;
}

// The rest of what Python calls

EXPORT void add_gauge(const char *path, const char *fields, int64_t base, int64_t scale) {
  if (gauge_count == GAUGES || !(gauges[gauge_count].path = strdup(path))) return;
  gauges[gauge_count].base = base, gauges[gauge_count].scale = scale;
  gauge_count += asprintf(&gauges[gauge_count].fields, " %s ", fields) > 0;
}

EXPORT void listen_to_overflows(int (*add_pending_call)(int (*)(void *), void *), int (*on_main_thread)(void *),
                                void *argument, void (*on_new_thread)(void), uintptr_t main_thread) {
  python.add_pending_call = add_pending_call, python.on_main_thread = on_main_thread, python.argument = argument;
  python.main_thread = main_thread, python.on_new_thread = on_new_thread;
}

EXPORT void stop_listening(void) { python.on_new_thread = NULL; }

EXPORT void set_mode(int mode) { self.mode = mode; }

EXPORT void set_thread_limit(uintptr_t thread, int64_t limit) {
  pthread_mutex_lock(&lock);
  Entry *known = find(&limits, thread, 1);
  if (known) *known = limits.entries[--limits.count];
  if (limit != NO_OWN_LIMIT) append(&limits, (Entry){.key = thread, .size = limit});
  pthread_mutex_unlock(&lock);
}

// How many of these bytes lie in host memory.
EXPORT int64_t bytes_on_host(uintptr_t at, int64_t size) {
  int64_t found = 0;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < on_host.count; i++) {
    uintptr_t start = on_host.entries[i].key, end = start + on_host.entries[i].size;
    if (at < end && start < at + size) found += (end < at + size ? end : at + size) - (start > at ? start : at);
  }
  pthread_mutex_unlock(&lock);
  return found;
}

// The bytes that one thread has got from the host since it was last asked about; 0 if there is no such thread.
EXPORT int64_t next_overflow(uintptr_t *thread) {
  Entry entry;
  if (!pop(&overflows, 0, SIZE_MAX, &entry)) return 0;
  *thread = entry.key;
  return entry.size;
}
