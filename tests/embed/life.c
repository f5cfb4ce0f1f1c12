/* The life of a handle, with every mistake that a caller can make, and with memory that runs out at each step.
 *
 * The model takes x float32[batch <= 64, 256] and ids int64[n]. It gives the rows of x @ w that ids pick, and where the
 * first column of x is positive. With -DKEEPS_STATE it also adds the number of earlier calls to the first of those.
 * Link it with --wrap for malloc, calloc, free, mmap, munmap and pthread_create.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { ROWS = 48, WIDTH = 256 };
static atomic_long live, until_failure = -1, threads_started;

static int fails(void) { return until_failure >= 0 && until_failure-- == 0; }
static void *counted(void *block) {
  live += block != NULL;
  return block;
}
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), __real_free(void *);
void *__real_mmap(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t), __real_pthread_create(pthread_t *, void *, void *(*)(void *), void *);
void *__wrap_malloc(size_t size) { return fails() ? NULL : counted(__real_malloc(size)); }
void *__wrap_calloc(size_t count, size_t size) { return fails() ? NULL : counted(__real_calloc(count, size)); }
void __wrap_free(void *block) {
  live -= block != NULL;
  __real_free(block);
}
void *__wrap_mmap(void *at, size_t size, int access, int flags, int file, off_t offset) {
  return fails() ? MAP_FAILED : counted(__real_mmap(at, size, access, flags, file, offset));
}
int __wrap_munmap(void *at, size_t size) {
  live--;
  return __real_munmap(at, size);
}
int __wrap_pthread_create(pthread_t *thread, void *options, void *(*start)(void *), void *argument) {
  if (fails()) return EAGAIN;
  threads_started++;
  return __real_pthread_create(thread, options, start, argument);
}

static float x[ROWS][WIDTH], transposed[WIDTH][ROWS], first_result[3][WIDTH];
static int64_t ids[] = {5, 0, 47}, x_shape[] = {ROWS, WIDTH}, ids_shape[] = {3};
typedef struct { fsl_tensor x, ids; } inputs;

static inputs good(void) {
  return (inputs){{.data = x, .ndim = 2, .dtype = FSL_FLOAT32, .shape = x_shape},
                  {.data = ids, .ndim = 1, .dtype = FSL_INT64, .shape = ids_shape}};
}

static inputs strided(void) {
  static int64_t strides[] = {1, ROWS};
  inputs given = good();
  given.x.data = (char *)transposed - 12, given.x.byte_offset = 12, given.x.strides = strides;
  return given;
}

/* Gives the status. A result must be that of a handle's call after `calls` others. */
static int call(model_t *model, inputs given, int calls) {
  fsl_tensor outputs[model_output_count];
  memset(outputs, 0xFF, sizeof outputs);
  int status = model_run(model, &given.x, outputs);
  if (status) {
    CHECK(!outputs[0].data && !outputs[1].data);
  } else {
    CHECK(outputs[0].ndim == 2 && outputs[0].shape[0] == 3 && outputs[0].shape[1] == WIDTH && !outputs[0].strides);
    CHECK(outputs[0].device.device_type == 1 && outputs[0].dtype.bits == 32 && (uintptr_t)outputs[0].data % 64 == 0);
    CHECK(outputs[1].shape[0] == ROWS / 3 && ((int64_t *)outputs[1].data)[1] == 5);
#ifndef KEEPS_STATE
    calls = 0;
#endif
    if (!first_result[0][0]) memcpy(first_result, outputs[0].data, sizeof first_result);
    for (int n = 0; n < 3 * WIDTH; n++)
      CHECK(((float *)outputs[0].data)[n] == first_result[n / WIDTH][n % WIDTH] + calls);
  }
  model_release(outputs);
  model_release(outputs);
  return status;
}

static void refuses(model_t *model, inputs given, const char *words) {
  int status = call(model, given, 0);
  if (!status || !strstr(model_error(status), words)) {
    fprintf(stderr, "wanted \"%s\", but got \"%s\"\n", words, model_error(status));
    exit(1);
  }
}
#define REFUSES(change, words) do { inputs given = good(); given.change; refuses(model, given, words); } while (0)
#define SHAPE(...) (int64_t[]){__VA_ARGS__}

static void mistakes(void) {
  model_t *model = model_open(2);
  CHECK(model && !call(model, good(), 0) && !call(model, strided(), 1));
  REFUSES(x.ndim = 1, "input 'x' has rank 1, but the model takes float32[batch, 256] with batch <= 64");
  REFUSES(x.ndim = -1, "input 'x' has rank -1");
  REFUSES(ids.dtype = FSL_INT32, "input 'ids' has dtype (code 0, 32 bits, 1 lanes), but the model takes int64[");
  REFUSES(x.shape = SHAPE(ROWS, 255), "input 'x' has size 255 on axis 1");
  REFUSES(x.shape = SHAPE(65, WIDTH), "input 'x' has size 65 on axis 0");
  REFUSES(x.shape = SHAPE(-1, WIDTH), "input 'x' has size -1 on axis 0");
  REFUSES(ids.shape = SHAPE(INT64_MAX), "input 'ids' has size 9223372036854775807 on axis 0");
  REFUSES(ids.data = SHAPE(1, ROWS, 2), "index 48 is out of range for an axis of size 48");
  REFUSES(x.shape = NULL, "input 'x' has a null pointer for its shape");
  REFUSES(ids.data = NULL, "input 'ids' has a null pointer for its data");
  REFUSES(x.device.device_type = 2, "input 'x' is on a device of type 2");
  refuses(NULL, good(), "the handle is null");
  inputs given = good();
  fsl_tensor outputs[2];
  CHECK(strstr(model_error(model_run(model, NULL, outputs)), "null pointer"));
  CHECK(strstr(model_error(model_run(model, &given.x, NULL)), "null pointer"));
  CHECK(*model_error(0) && *model_error(-1) && *model_error(1 << 30) && strstr(model_error(1), "allocate ... bytes"));
  CHECK(!call(model, good(), 2) && !model_run(model, &given.x, outputs));
  model_close(model);
  CHECK(outputs[0].shape[0] == 3);
  model_release(outputs), model_release(NULL), model_close(NULL);
  CHECK(!model_open(-1) && errno == EINVAL && !live);
}

static void shortages(void) {
  for (int step = 0, is_short = 1; is_short; step++) {
    until_failure = step;
    model_t *model = model_open(2);
    CHECK(model || errno == ENOMEM);
    for (int calls = 0; model && calls < 2; calls++) {
      int status = call(model, strided(), calls);
      if (status) CHECK(strstr(model_error(status), "cannot allocate") && !call(model, strided(), calls));
    }
    model_close(model);
    is_short = until_failure < 0;
    CHECK(!live && (is_short || step > 8));
  }
  until_failure = -1;
}

static void *caller(void *shared) {
  model_t *own = model_open(2);
  for (int calls = 0; calls < 10; calls++) {
    CHECK(!call(own, good(), calls));
#ifndef KEEPS_STATE
    CHECK(!call(shared, good(), 0));
#endif
  }
  model_close(own);
  return shared;
}

static void threads_and_a_fork(void) {
  long before = threads_started;
  model_t *model = model_open(3);
  pthread_t callers[4];
  for (int n = 0; n < 4; n++) CHECK(!pthread_create(&callers[n], NULL, caller, model));
  for (int n = 0; n < 4; n++) CHECK(!pthread_join(callers[n], NULL));
  CHECK(threads_started - before == 4 + 2); /* The handles share the workers. */
#ifdef NO_FORK /* qemu cannot start a thread in the child of a process that has threads. */
  model_close(model);
  return;
#endif
  int status;
  pid_t child = fork();
  CHECK(!call(model, good(), 0));
  model_close(model);
  CHECK(!live && threads_started - before == (child ? 6 : 8));
  if (!child) exit(0);
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
  for (int row = 0; row < ROWS; row++)
    for (int column = 0; column < WIDTH; column++) x[row][column] = transposed[column][row] = (row + column) % 3 - 1;
  mistakes();
  shortages();
  threads_and_a_fork();
  fwrite(first_result, sizeof first_result, 1, stdout);
  return 0;
}
