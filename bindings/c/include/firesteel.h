/* Runs models that Firesteel has exported. Generated from src/lib.rs: see tests/header.rs. */

#ifndef FIRESTEEL_H
#define FIRESTEEL_H

#include <stddef.h>
#include <stdint.h>

// After any status but `OK`, `firesteel_last_error` says more, and the model can be called again.
typedef enum {
  FIRESTEEL_STATUS_OK,
  // The file could not be read.
  FIRESTEEL_STATUS_IO_ERROR,
  // The file is damaged, too new, or no model at all.
  FIRESTEEL_STATUS_BAD_FILE,
  // An argument is null, or an input has the wrong dtype, rank or size.
  FIRESTEEL_STATUS_BAD_INPUT,
  // An index is out of range, or another of the model's checks on its data has failed.
  FIRESTEEL_STATUS_BAD_INDEX,
  FIRESTEEL_STATUS_OUT_OF_MEMORY,
} FiresteelStatus;

// A `BOOL` is one byte, which is 0 or 1.
typedef enum {
  FIRESTEEL_DTYPE_BOOL,
  FIRESTEEL_DTYPE_UINT8,
  FIRESTEEL_DTYPE_INT8,
  FIRESTEEL_DTYPE_INT16,
  FIRESTEEL_DTYPE_INT32,
  FIRESTEEL_DTYPE_INT64,
  FIRESTEEL_DTYPE_FLOAT16,
  FIRESTEEL_DTYPE_BFLOAT16,
  FIRESTEEL_DTYPE_FLOAT32,
  FIRESTEEL_DTYPE_FLOAT64,
} FiresteelDtype;

// A loaded model. Any number of threads may call it at once.
typedef struct FiresteelModel FiresteelModel;

// The results of one call. They stay valid after the model is freed.
typedef struct FiresteelResults FiresteelResults;

// A tensor, whose elements are contiguous and in row-major order.
typedef struct {
  // A `FiresteelDtype`.
  int32_t dtype;
  size_t rank;
  const size_t *sizes;
  const void *data;
} FiresteelTensor;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of this thread's last error. It is valid until the thread's next error.
const char *firesteel_last_error(void);

// Maps a file, checks it and compiles it. `path` is in UTF-8. `threads` is the size of the model's
// pool, the calling thread included, or 0 for one thread on each core.
//
// The file must not be overwritten in place until the model is freed.
FiresteelStatus firesteel_load(const char *path, size_t threads, FiresteelModel **model);

// Frees a model that no thread is calling. Null is allowed.
void firesteel_free(FiresteelModel *model);

size_t firesteel_input_count(const FiresteelModel *model);

size_t firesteel_output_count(const FiresteelModel *model);

// Null if there is no such input. The model owns the name.
const char *firesteel_input_name(const FiresteelModel *model, size_t index);

// Null if there is no such output. The model owns the name.
const char *firesteel_output_name(const FiresteelModel *model, size_t index);

// The dtype and sizes that an input must have, with `SIZE_MAX` for a free size and no data. The
// dtype is -1 if there is no such input.
FiresteelTensor firesteel_input(const FiresteelModel *model, size_t index);

// Calls the model on `count` inputs. Free `*results` with `firesteel_free_results`.
FiresteelStatus firesteel_run(const FiresteelModel *model,
                              const FiresteelTensor *inputs,
                              size_t count,
                              FiresteelResults **results);

// One of the results, which own its sizes and data. The dtype is -1 if there is no such result.
FiresteelTensor firesteel_result(const FiresteelResults *results, size_t index);

// Null is allowed.
void firesteel_free_results(FiresteelResults *results);

// Gives the buffers that calls overwrite, such as a key-value cache, their exported values.
void firesteel_reset(const FiresteelModel *model);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FIRESTEEL_H */
