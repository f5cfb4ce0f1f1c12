/* A 1x1 convolution without bias, as a custom operator. Its tensors are DLPack's, and row-major. */
#include <stdint.h>

typedef struct {
  void *data;
  int32_t device[2];
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

int32_t pointwise(const DLTensor *inputs, DLTensor *outputs) {
  if (inputs[0].code != 2 || inputs[0].bits != 32) return 1; /* Not float32. Any status but 0 fails the call. */
  const int64_t *shape = inputs[0].shape;
  const int64_t images = shape[0], depth = shape[1], pixels = shape[2] * shape[3], channels = outputs[0].shape[1];
  const float *x = inputs[0].data, *weight = inputs[1].data;
  for (int64_t image = 0; image < images; image++)
    for (int64_t channel = 0; channel < channels; channel++) {
      float *restrict y = (float *)outputs[0].data + (image * channels + channel) * pixels;
      for (int64_t pixel = 0; pixel < pixels; pixel++) y[pixel] = 0;
      for (int64_t k = 0; k < depth; k++)
        for (int64_t pixel = 0; pixel < pixels; pixel++)
          y[pixel] += weight[channel * depth + k] * x[(image * depth + k) * pixels + pixel];
    }
  return 0;
}
