// A CUDA driver that launches nothing, so that Triton's own launcher, down to its C, runs without a GPU.
#include <stdint.h>
#include <string.h>

#include "cuda.h"

void (*on_launch)(void *function, unsigned programs, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (on_launch) on_launch(function, config->gridDimX, parameters);
  return CUDA_SUCCESS;
}

// It refuses what the real one is documented to refuse. The map holds the arguments, so two maps can be compared.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  unsigned row_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : 2);
  int valid = rank >= 1 && rank <= 5 && address && (uintptr_t)address % 16 == 0 && row_bytes % 16 == 0;
  valid &= swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= 16u << swizzle;
  memset(map, 0, sizeof *map);
  map->opaque[0] = (uintptr_t)address;
  map->opaque[2] = type << 8 | swizzle;
  for (unsigned i = 0; valid && i < rank; i++) {
    valid &= shape[i] >= 1 && shape[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256;
    valid &= i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40);
    map->opaque[3 + i] = shape[i] << 16 | box[i];
    map->opaque[8 + i] = i ? strides[i - 1] : 0;
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

#define ANSWER(target, value) { *(target) = value; return CUDA_SUCCESS; }
static uintptr_t handles;

CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)1)
CUresult cuDeviceGet(CUdevice *device, int number) ANSWER(device, number)
CUresult cuDriverGetVersion(int *version) ANSWER(version, 13020)
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, "invalid argument")
CUresult cuModuleLoadData(CUmodule *module, const void *image) ANSWER(module, (CUmodule)++handles)
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) ANSWER(function, (CUfunction)module)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) ANSWER(value, 227 * 1024)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) ANSWER(value, 1024)
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) ANSWER((CUdeviceptr *)value, pointer)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
