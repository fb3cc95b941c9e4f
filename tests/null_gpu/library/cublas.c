/* cuBLAS and cuBLASLt. Each matmul is logged with its sizes, its inputs' type and its alignment. */
#include <library_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "null_gpu.h"

typedef struct { const void *data; cudaDataType type; int64_t stride; } Matrix;

/* Tensor cores run at full speed only if each row of each matrix begins at a multiple of 16 bytes. */
static int is_aligned(Matrix matrix) {
  int64_t item_size = matrix.type == CUDA_R_32F ? 4 : 2;
  return (uintptr_t)matrix.data % 16 == 0 && matrix.stride * item_size % 16 == 0;
}

static int matmul(int64_t m, int64_t n, int64_t k, int batch, Matrix a, Matrix b, Matrix c) {
  const char *type = a.type == CUDA_R_16BF ? "bf16" : a.type == CUDA_R_16F ? "fp16" : "fp32";
  int aligned = is_aligned(a) && is_aligned(b) && is_aligned(c);
  note("matmul %s m=%ld n=%ld k=%ld batch=%d aligned=%d\n", type, m, n, k, batch, aligned);
  return SUCCESS;
}

RETURNS_NEW_HANDLE(cublasCreate_v2)

int cublasGetPointerMode_v2(Handle handle, int *mode) { return *mode = 0; }
int cublasGetMathMode(Handle handle, int *mode) { return *mode = 0; }

#define SIZES Handle handle, int transpose_a, int transpose_b, int m, int n, int k, void *alpha

int cublasGemmEx(SIZES, void *a, cudaDataType a_type, int lda, void *b, cudaDataType b_type, int ldb,
                 void *beta, void *c, cudaDataType c_type, int ldc) {
  return matmul(m, n, k, 1, (Matrix){a, a_type, lda}, (Matrix){b, b_type, ldb}, (Matrix){c, c_type, ldc});
}

int cublasGemmStridedBatchedEx(SIZES, void *a, cudaDataType a_type, int lda, int64_t a_step, void *b,
                               cudaDataType b_type, int ldb, int64_t b_step, void *beta, void *c,
                               cudaDataType c_type, int ldc, int64_t c_step, int batch) {
  return matmul(m, n, k, batch, (Matrix){a, a_type, lda}, (Matrix){b, b_type, ldb}, (Matrix){c, c_type, ldc});
}

#define FP32(data, stride) ((Matrix){data, CUDA_R_32F, stride})

int cublasSgemm_v2(SIZES, void *a, int lda, void *b, int ldb, void *beta, void *c, int ldc) {
  return matmul(m, n, k, 1, FP32(a, lda), FP32(b, ldb), FP32(c, ldc));
}

int cublasSgemmStridedBatched(SIZES, void *a, int lda, int64_t a_step, void *b, int ldb, int64_t b_step,
                              void *beta, void *c, int ldc, int64_t c_step, int batch) {
  return matmul(m, n, k, batch, FP32(a, lda), FP32(b, ldb), FP32(c, ldc));
}

/* cuBLASLt, which takes the matmuls that have a bias. */

typedef struct { cudaDataType type; int64_t rows, columns, stride; } Layout;
enum { HEURISTIC_RESULT_BYTES = 96 };

RETURNS_NEW_HANDLE(cublasLtCreate)
RETURNS_NEW_HANDLE(cublasLtMatmulDescCreate)
RETURNS_NEW_HANDLE(cublasLtMatmulPreferenceCreate)

int cublasLtMatrixLayoutCreate(Layout **layout, cudaDataType type, int64_t rows, int64_t columns,
                               int64_t stride) {
  *layout = malloc(sizeof **layout);
  **layout = (Layout){type, rows, columns, stride};
  return SUCCESS;
}

int cublasLtMatrixLayoutDestroy(Layout *layout) {
  free(layout);
  return SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(Handle handle, Handle operation, Layout *a, Layout *b, Layout *c,
                                   Layout *d, Handle preference, int wanted, void *results, int *found) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  *found = 1;
  return SUCCESS;
}

int cublasLtMatmul(Handle handle, Handle operation, void *alpha, void *a, Layout *of_a, void *b,
                   Layout *of_b, void *beta, void *c, Layout *of_c, void *d, Layout *of_d) {
  int64_t m = of_d->rows, k = of_a->rows * of_a->columns / m; /* whether or not A is transposed */
  return matmul(m, of_d->columns, k, 1, (Matrix){a, of_a->type, of_a->stride},
                (Matrix){b, of_b->type, of_b->stride}, (Matrix){d, of_d->type, of_d->stride});
}
