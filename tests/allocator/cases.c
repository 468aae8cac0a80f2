// Runs the case that its first argument names. It includes the C file, so that a sanitizer sees all of it.
#include "../../cudnn_guard/allocator/fallback.c"

#include <assert.h>
#include <sys/wait.h>

#undef MIB
#include "stand_ins.h"

static const char *meminfo;

static void set_host_free(long mib) {
  FILE *file = fopen(meminfo, "w");
  fprintf(file, "MemTotal: 999999999 kB\nMemAvailable:   %ld kB\nActive(anon): 5 kB\n", mib * 1024);
  fclose(file);
}

static bool on_the_host(uintptr_t at) { return at && bytes_on_host(at, 1); }
static bool on_the_gpu(uintptr_t at) { return at && !bytes_on_host(at, 1); }

static void cache_is_emptied_first(void) {
  cache_segment(empty_segment(80 * MIB));
  assert(on_the_gpu(empty_segment(60 * MIB)) && flushes == 1 && !driver.pinned);
  uintptr_t at = empty_segment(60 * MIB), thread;
  assert(on_the_host(at) && flushes == 2 && !cudaGetLastError() && state.on_host[0] == 60 * MIB);
  memset((char *)at + 8, 1, 60 * MIB - 8);
  assert(next_overflow(&thread) == 60 * MIB && thread == (uintptr_t)pthread_self() && !next_overflow(&thread));
}

static void not_for_each_tensor_that_overflows(void) {
  assert(on_the_gpu(empty_segment(100 * MIB)) && on_the_host(empty_segment(20 * MIB)) && flushes == 1);
  emptied_in_vain[0] += 99000;  // however slow this machine is
  assert(on_the_host(empty_segment(20 * MIB)) && on_the_host(empty_pages(PAGE)) && flushes == 1);
  assert(!convolution_workspace(20 * MIB) && flushes == 2);
  assert(on_the_host(empty_pages(4 * PAGE)) && flushes == 3);
  emptied_in_vain[0] = 0;
  assert(on_the_host(empty_segment(20 * MIB)) && flushes == 4);
}

static void spare_is_used_again_and_dropped(void) {
  cudaSetDevice(1);
  uintptr_t at = empty_segment(120 * MIB);
  cudaSetDevice(0);
  free_segment(at);
  assert(driver.synchronized == 2 && !state.on_host[1] && state.pinned == 120 * MIB);
  assert(empty_segment(110 * MIB) == at && driver.pins == 1);
  free_segment(at);
  drop_spare();
  assert(!state.pinned && !driver.pinned);
}

static void buffers_for_python(void) {
  char *at = pin_memory(34 * MIB + 5);
  assert(at && driver.pinned == 34 * MIB + 5 && !at[34 * MIB + 4] && !state.pinned && !bytes_on_host((uintptr_t)at, 1));
  unpin_memory(at, 34 * MIB + 5);
  driver.cannot_pin = 1;
  assert(!driver.pinned && !pin_memory(MIB) && !cudaGetLastError());
}

static void spare_for_python(void) {
  int64_t size = 130 * MIB;
  uintptr_t at = empty_segment(120 * MIB);
  free_segment(at);
  assert(!give_spare_away(&size) && (size = MIB) && (uintptr_t)give_spare_away(&size) == at && size == 120 * MIB);
  drop_spare();
  assert(!state.pinned && driver.pinned == size && !give_spare_away(&size));
  unpin_memory((void *)at, size);
  assert(!driver.pinned);
}

static void no_guard(void) {
  uintptr_t at = empty_segment(120 * MIB);
  state.limit = 0;
  assert(!empty_segment(120 * MIB) && !empty_pages(120 * MIB));
  free_segment(at);
  assert(!driver.pinned);
}

static void a_cap(void) {
  void *earlier;
  assert(!cudaMalloc(&earlier, 20 * MIB));
  forget_segments((uintptr_t)earlier, 1), note_segment((uintptr_t)earlier, 20 * MIB, 0);
  state.cap[0] = 50 * MIB;
  assert(on_the_host(empty_segment(40 * MIB)) && on_the_gpu(empty_segment(10 * MIB)));
  free_segment((uintptr_t)earlier);
  assert(on_the_gpu(empty_segment(40 * MIB)) && driver.used[0] == 50 * MIB);
}

static void half_of_what_is_free(void) {
  set_host_free(500);
  assert(!empty_segment(260 * MIB) && on_the_host(empty_segment(240 * MIB)));
  set_host_free(260);
  assert(!empty_segment(120 * MIB));
  set_host_free(2000), state.ranks = 4;
  assert(!empty_segment(120 * MIB) && state.pinned == 240 * MIB);
}

static void a_given_limit(void) {
  state.limit = 300 * MIB, state.buffers = 100 * MIB;
  free_segment(empty_segment(110 * MIB));
  assert(!empty_segment(210 * MIB) && on_the_host(empty_segment(190 * MIB)) && driver.pinned == 190 * MIB);
  state.limit = 9999 * MIB, set_host_free(120);
  assert(!empty_segment(110 * MIB));
}

static void a_control_group(void) {
  add_gauge(meminfo, "Active(anon): MemAvailable:", 4096 * 1024 + 5 + 400 * MIB, -1);
  assert(!empty_segment(202 * MIB) && on_the_host(empty_segment(200 * MIB)));
}

static void hosts_that_cannot_serve(void) {
  _Atomic long *reasons[] = {&driver.integrated, &driver.other_address, &driver.cannot_pin};
  for (int i = 0; i < 3; i++) {
    *reasons[i] = 4096;
    assert(!empty_segment(120 * MIB) && !driver.pinned && !state.pinned && !cudaGetLastError());
    *reasons[i] = 0;
  }
}

static void workspaces(void) {
  assert(on_the_gpu(convolution_workspace(100 * MIB)) && !convolution_workspace(20 * MIB));
  assert(on_the_host(convolution_result(20 * MIB)));
  set_mode(WORKSPACES_TOO);
  assert(on_the_host(convolution_workspace(20 * MIB)));
}

static void modes(void) {
  set_mode(HOST_ONLY);
  assert(on_the_host(empty_segment(2 * MIB)) && !driver.used[0]);
  set_mode(GPU_ONLY);
  assert(!empty_segment(120 * MIB));
}

static void room_for_kernels(void) {
  state.reserve = 30 * MIB;
  uintptr_t fits = empty_segment(96 * MIB);
  assert(on_the_gpu(fits) && !state.cramped && on_the_host(empty_segment(8 * MIB)) && state.cramped == 1);
  free_segment(fits);
  assert(on_the_host(empty_segment(96 * MIB)) && on_the_gpu(empty_segment(60 * MIB)));
  set_mode(GPU_ONLY);
  assert(!empty_segment(30 * MIB));
  set_mode(USUAL), set_host_free(0);
  assert(on_the_gpu(empty_segment(30 * MIB)));
}

static void pages(void) {
  uintptr_t at = empty_pages(160 * MIB);
  assert(bytes_on_host(at, 160 * MIB) == 60 * MIB && on_the_gpu(at) && flushes == 1);
  assert(state.on_device[0] == 100 * MIB && state.on_host[0] == 60 * MIB);
  free_pages(at, 160 * MIB);
  long pins = driver.pins;
  assert(!state.on_device[0] && !state.on_host[0] && (at = empty_pages(160 * MIB)) && flushes == 2);
  free_pages(at, 160 * MIB);
  drop_spare();
  assert(driver.pins == pins && !state.pinned && !driver.used[0]);
}

static void pages_under_a_cap_that_is_full_already(void) {
  state.cap[0] = 50 * MIB;
  uintptr_t segment = empty_segment(50 * MIB);
  assert(on_the_host(empty_pages(PAGE)));
  free_segment(segment);
  uintptr_t at = empty_pages(3 * PAGE);
  assert(bytes_on_host(at, 3 * PAGE) == PAGE && driver.used[0] == 2 * PAGE);
}

static void pages_beyond_the_limit_are_never_pinned(void) {
  assert(!empty_pages(4000 * MIB) && driver.pins == 1 && !state.pinned && !driver.used[0]);
  assert(empty_pages(200 * MIB));
}

static void *try_too_much(void *name) {
  prctl(PR_SET_NAME, name);
  return (void *)empty_segment(120 * MIB);
}

static bool gets_it(char *name) {
  pthread_t thread;
  void *result;
  assert(!pthread_create(&thread, NULL, try_too_much, name) && !pthread_join(thread, &result));
  return result;
}

static void limits_of_threads(void) {
  set_thread_limit((uintptr_t)pthread_self(), 0);
  assert(!empty_segment(120 * MIB) && gets_it("worker") && gets_it("pt_autograd_0"));
  set_thread_limit(AUTOGRAD_THREADS, 0);
  assert(gets_it("worker") && !gets_it("pt_autograd_0"));
  set_thread_limit((uintptr_t)pthread_self(), NO_OWN_LIMIT);
  assert(empty_segment(120 * MIB));
}

static void *churn(void *number) {
  unsigned seed = (uintptr_t)number;
  cudaSetDevice(seed % 2);
  for (int i = 0; i < 300; i++) {
    long size = (1 + rand_r(&seed) % 7) * (long)PAGE;
    uintptr_t thread, at = i % 2 ? empty_segment(size) : empty_pages(size);
    assert(at);
    bytes_on_host(at, size), next_overflow(&thread);
    i % 2 ? free_segment(at) : free_pages(at, size);
    if (i % 50 == 0) drop_spare();
  }
  return NULL;
}

static void with_threads(void (*meanwhile)(void)) {
  pthread_t threads[6];
  set_host_free(64000);
  free_pages(empty_pages(160 * MIB), 160 * MIB);
  for (uintptr_t i = 0; i < 6; i++) assert(!pthread_create(&threads[i], NULL, churn, (void *)i));
  if (meanwhile) meanwhile();
  for (int i = 0; i < 6; i++) pthread_join(threads[i], NULL);
}

static void threads(void) {
  with_threads(NULL);
  drop_spare();
  assert(!state.pinned && driver.pinned == 2 * MIB && !driver.used[0] && !driver.used[1]);
  assert(!state.on_host[0] && !state.on_host[1] && !state.on_device[0] && !state.on_device[1]);
}

static void fork_often(void) {
  uintptr_t at = empty_segment(120 * MIB);
  for (int i = 0, status; i < 20; i++) {
    pid_t child = fork();
    if (!child) _exit(alarm(20) || bytes_on_host(at, 1) || state.pinned || !msync((void *)at, 4096, MS_ASYNC));
    assert(waitpid(child, &status, 0) == child && !status);
  }
  assert(on_the_host(at));
}

static void forks(void) { with_threads(fork_often); }

static int their_calls;
static int (*their_next)(void **, size_t);
static int their_hook(void **at, size_t size) { return their_calls++, their_next(at, size); }

static void hook_first(void) {
  struct link_map *map;
  dlinfo(dlopen("libtorch_allocator.so", RTLD_LAZY), RTLD_DI_LINKMAP, &map);
  Library library = {.base = map->l_addr, .dynamic = map->l_ld};
  dl_iterate_phdr(read_headers, &library);
  their_next = cudaMalloc;
  assert(write_slot(&library, slot_of(&library, "cudaMalloc"), their_hook));
}

static void another_tools_hook(void) { assert(on_the_host(empty_segment(120 * MIB)) && their_calls == 2); }

static void another_library(void) { assert(attach("libmissing.so") && attach("libcuda.so.1")); }

#define CASE(name) {#name, name}

int main(int count, char **arguments) {
  const struct {
    const char *name;
    void (*run)(void);
  } cases[] = {
      CASE(cache_is_emptied_first), CASE(spare_is_used_again_and_dropped), CASE(no_guard), CASE(a_cap),
      CASE(half_of_what_is_free), CASE(a_given_limit), CASE(a_control_group), CASE(hosts_that_cannot_serve),
      CASE(workspaces), CASE(modes), CASE(room_for_kernels), CASE(pages), CASE(pages_under_a_cap_that_is_full_already),
      CASE(pages_beyond_the_limit_are_never_pinned), CASE(limits_of_threads), CASE(threads), CASE(forks),
      CASE(another_tools_hook), CASE(another_library), CASE(not_for_each_tensor_that_overflows),
      CASE(buffers_for_python), CASE(spare_for_python),
  };
  assert(count == 3);
  meminfo = arguments[2], set_host_free(4096);
  add_gauge(meminfo, "MemAvailable:", 0, 1024);
  state.limit = HALF_OF_FREE;
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    if (strcmp(cases[i].name, arguments[1])) continue;
    if (cases[i].run == another_tools_hook) hook_first();
    assert(!attach("libtorch_allocator.so"));
    cases[i].run();
    _exit(0);  // what a case has not freed is no leak of the C file's
  }
  return 2;
}
