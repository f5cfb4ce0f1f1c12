/* Runs a model of one float32 input, from Fuseline's model.o or, with -DONNXRUNTIME, through onnxruntime's library.
 *
 *   PROGRAM THREADS SECONDS MODEL.onnx INPUT_NAME OUTPUT_NAME SIZE... < input.raw
 *
 * It prints the first element of its first result at once, and then the median seconds of the calls that follow.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FIRST_SIZE = 6, MOST_CALLS = 1 << 20 };
static int64_t shape[8], rank, count = 1;
static float *data;

#ifdef ONNXRUNTIME
/* The wheel has the library but no header. These places in its table of functions are part of its ABI. */
enum { MESSAGE = 2, NEW_ENV = 3, NO_TELEMETRY = 6, NEW_SESSION = 7, RUN = 9, NEW_OPTIONS = 10, SET_THREADS = 24,
       NEW_TENSOR = 49, DATA_OF = 51, NEW_MEMORY_INFO = 69, RELEASE_VALUE = 96 };
typedef void *(*function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);
typedef struct { const function *(*api)(uint32_t version); } api_base;
const api_base *OrtGetApiBase(void);
static const function *api;
static intptr_t session, input, names[2];

static void *invoke(int place, const intptr_t *x) { return api[place](x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]); }
#define AT(variable) (intptr_t)&(variable)
#define CHECK(place, ...) \
  for (void *status = invoke(place, (intptr_t[8]){__VA_ARGS__}); status; exit(1)) \
  fprintf(stderr, "%s\n", (char *)invoke(MESSAGE, (intptr_t[8]){(intptr_t)status}))

static void start(char **argv) {
  intptr_t env, options, memory;
  api = OrtGetApiBase()->api(16);
  CHECK(NEW_ENV, 3, (intptr_t) "benchmark", AT(env));
  CHECK(NO_TELEMETRY, env);
  CHECK(NEW_OPTIONS, AT(options));
  CHECK(SET_THREADS, options, atoi(argv[1]));
  CHECK(NEW_SESSION, env, (intptr_t)argv[3], options, AT(session));
  CHECK(NEW_MEMORY_INFO, 1, 0, AT(memory));
  CHECK(NEW_TENSOR, memory, (intptr_t)data, count * sizeof(float), (intptr_t)shape, rank, 1, AT(input));
  names[0] = (intptr_t)argv[4], names[1] = (intptr_t)argv[5];
}

static float run(void) {
  intptr_t output = 0;
  float *result;
  CHECK(RUN, session, 0, AT(names[0]), AT(input), 1, AT(names[1]), 1, AT(output));
  CHECK(DATA_OF, output, AT(result));
  float first = result[0];
  invoke(RELEASE_VALUE, (intptr_t[8]){output});
  return first;
}
#else
#include "model.h"
static model_t *model;

static void start(char **argv) { model = model_open(atoi(argv[1])); }

static float run(void) {
  fsl_tensor input = {.data = data, .ndim = rank, .dtype = FSL_FLOAT32, .shape = shape}, output;
  for (int status = model_run(model, &input, &output); status; exit(1)) fprintf(stderr, "%s\n", model_error(status));
  float first = *(float *)output.data;
  model_release(&output);
  return first;
}
#endif

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int argc, char **argv) {
  for (; FIRST_SIZE + rank < argc; rank++) count *= shape[rank] = atoll(argv[FIRST_SIZE + rank]);
  data = malloc(count * sizeof(float));
  if (fread(data, sizeof(float), count, stdin) != (size_t)count) return 2;
  start(argv);
  printf("%.9g\n", run());
  fflush(stdout);

  static double seconds[MOST_CALLS];
  int calls = 0;
  for (double end = now() + atof(argv[2]); calls < 3 || (now() < end && calls < MOST_CALLS); calls++) {
    double before = now();
    run();
    seconds[calls] = now() - before;
  }
  qsort(seconds, calls, sizeof(double), ascending);
  printf("%.9g\n", seconds[calls / 2]);
  return 0;
}
