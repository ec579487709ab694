/* milane's C interface. Generated from the crate milane-c: do not edit.
 *
 * Each function that can fail returns a MilaneStatus, and then milane_last_error() says why.
 * Results are written through the last pointers, and only on success. Strings are UTF-8.
 *
 * Handles are checked: one that is null, freed or of another kind is an error. Any other pointer
 * must be null, or valid for its stated length during the call. Any thread may call any function.
 */

#ifndef MILANE_H
#define MILANE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The offset that BLOBFILE must give for a file made by milane_blob_*.
#define MILANE_BLOB_OFFSET 64

// The bytes that such a file has before its values.
#define MILANE_BLOB_HEADER 128

// The most axes that a tensor may have.
#define MILANE_MAX_RANK 8

// A device, and the graphs and tensors made on it.
typedef struct MilaneContext MilaneContext;

// A Neural Engine, real or simulated, that takes MIL text.
typedef struct MilaneEngine MilaneEngine;

// A graph, compiled for a context.
typedef struct MilaneGraph MilaneGraph;

// A loaded MIL program, with a surface for each port.
typedef struct MilaneKernel MilaneKernel;

// A language model on a device, with the cache of its last prompt.
typedef struct MilaneModel MilaneModel;

// Memory on a device.
typedef struct MilaneTensor MilaneTensor;

// MILANE_OK, or the kind of a failure.
typedef int32_t MilaneStatus;

// Where and how to compute. Zero or null is the default of each field.
typedef struct MilaneOptions {
  // "auto", "cpu", "coreml", "ane", "coreml-sim" or "ane-sim".
  const char *device;
  // How far the arithmetic may be narrowed: "f32", "bf16", "f16" or "int8".
  const char *precision;
  // The chip that a simulator plays: "m1" to "m5".
  const char *chip;
  // For graphs, the processors that Core ML may use: "cpu", "gpu", "ane" or "all".
  const char *compute_units;
  // For graphs, WebNN's hint: "default", "high-performance" or "low-power".
  const char *power_preference;
  // CPU threads.
  size_t threads;
} MilaneOptions;

// A size for a named dimension.
typedef struct MilaneDimension {
  // The name, such as "batch_size".
  const char *name;
  // The size.
  size_t size;
} MilaneDimension;

// Which of a graph's three lists of ports is meant.
typedef int32_t MilanePortKind;

// The type of a tensor's elements. They are little-endian; 4-bit ones lie two to a byte, low half first.
typedef int32_t MilaneDataType;

// An element type and a shape.
typedef struct MilaneType {
  // The type of each element.
  MilaneDataType dtype;
  // The number of axes; 0 for a scalar.
  size_t rank;
  // The length of each axis, outermost first. A port has -1 where it takes several lengths.
  int64_t shape[MILANE_MAX_RANK];
} MilaneType;

// A place where a tensor is bound.
typedef struct MilanePort {
  // Its name, which lasts as long as the graph.
  const char *name;
  // The tensors that it takes.
  struct MilaneType type;
} MilanePort;

// Which model to load. Each field but the first may be null.
typedef struct MilaneModelSource {
  // A run folder, a model folder, a checkpoint or a Hub id.
  const char *model;
  // A LoRA adapter's folder.
  const char *adapter;
  // A tokenizer's file, folder or Hub id, in place of the model's.
  const char *tokenizer;
  // "int8" or "int4", to hold the matrices in fewer bits.
  const char *quantize;
  // The device that reads prompts, if not the one that decodes. Both must be Apple's.
  const char *prefill_device;
} MilaneModelSource;

// What to generate. Start from milane_request().
typedef struct MilaneRequest {
  // The text to continue, or to answer if the model has a chat template.
  const char *prompt;
  // Continues the prompt as it is, with no chat template.
  bool raw;
  // The system message, or null for the model's own.
  const char *system;
  // The most tokens to generate; 0 is 2,048, or the length that the model was trained on.
  size_t max_tokens;
  // 0 always takes the likeliest token. Negative follows the model's generation_config.json.
  double temperature;
  // How many of the likeliest tokens to keep; 0 keeps all. Negative follows the model.
  int64_t top_k;
  // Keeps the likeliest tokens whose probabilities add up to this. Negative follows the model.
  double top_p;
  // The seed of sampling. Negative takes a new one each time.
  int64_t seed;
  // Generation ends before any of these texts.
  const char *const *stop;
  // How many there are.
  size_t stop_count;
} MilaneRequest;

// Gets each piece of new text, which is whole UTF-8, may be empty, and lasts only during the
// call. Returns whether to go on.
typedef bool (*MilaneOnText)(const char *text, void *user);

// Why generation ended.
typedef int32_t MilaneFinish;

// What came of a request.
typedef struct MilaneCompletion {
  // Why it ended.
  MilaneFinish finish;
  // The tokens of the prompt.
  size_t prompt_tokens;
  // The new tokens, without an end token.
  size_t tokens;
  // The time to the first token.
  double prefill_ms;
  // The time of the others.
  double decode_ms;
} MilaneCompletion;

// A file that MIL text names as "@model_path/weights/NAME".
typedef struct MilaneWeights {
  // The name, with or without that prefix.
  const char *name;
  // The whole file.
  const void *data;
  // Its size.
  size_t size;
} MilaneWeights;

// A MIL program. Its ports count in the order of their sorted names. Each row of a port starts at
// a multiple of 64 bytes, and the sizes include that padding.
typedef struct MilaneProgram {
  // The MIL text, whose function `main` is run.
  const char *text;
  // The weight files.
  const struct MilaneWeights *weights;
  // How many there are.
  size_t weight_count;
  // The bytes of each input.
  const size_t *input_sizes;
  // How many there are.
  size_t input_count;
  // The bytes of each output.
  const size_t *output_sizes;
  // How many there are.
  size_t output_count;
} MilaneProgram;

// The tensors that a graph reads.
#define MILANE_INPUT 0

// The tensors that it writes.
#define MILANE_OUTPUT 1

// The tensors that it updates in place.
#define MILANE_STATE 2

// At an end token or a stop string.
#define MILANE_STOPPED 0

// At `max_tokens`, or at the end of the model's context.
#define MILANE_LENGTH 1

// The callback returned false.
#define MILANE_CANCELLED 2

// The call succeeded.
#define MILANE_OK 0

// An argument breaks a rule: a null pointer, a wrong size, an unknown name.
#define MILANE_INVALID_ARGUMENT 1

// A handle has been freed, or its context closed.
#define MILANE_CLOSED 2

// The request is valid, but this machine, device or build cannot serve it.
#define MILANE_NOT_SUPPORTED 3

// A device failed while compiling or running.
#define MILANE_DEVICE_FAILED 4

// An allocation was refused.
#define MILANE_OUT_OF_MEMORY 5

// A file cannot be read or understood.
#define MILANE_BAD_FILE 6

// A fault in milane itself. Please report it, with its message.
#define MILANE_INTERNAL 7

// float.
#define MILANE_FLOAT32 0

// IEEE half precision.
#define MILANE_FLOAT16 1

// The upper half of a float.
#define MILANE_BFLOAT16 2

// int64_t.
#define MILANE_INT64 3

// uint64_t.
#define MILANE_UINT64 4

// int32_t.
#define MILANE_INT32 5

// uint32_t.
#define MILANE_UINT32 6

// int8_t.
#define MILANE_INT8 7

// uint8_t.
#define MILANE_UINT8 8

// -8 to 7.
#define MILANE_INT4 9

// 0 to 15.
#define MILANE_UINT4 10

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *milane_version(void);

// Opens a device. `options` may be null. A named device that this machine lacks is
// MILANE_NOT_SUPPORTED.
MilaneStatus milane_context_open(const struct MilaneOptions *options,
                                 struct MilaneContext **context);

// The name of the device in use, which is never "auto". It lasts as long as the context.
MilaneStatus milane_context_device(const struct MilaneContext *context, const char **name);

// Closes a context, and frees its graphs and tensors. Calls that are under way run to their end.
MilaneStatus milane_context_close(struct MilaneContext *context);

// Reads and compiles an ONNX model or a milane graph. A named dimension that `dimensions` leaves
// out takes its size from the inputs of each dispatch.
MilaneStatus milane_graph_load(const struct MilaneContext *context,
                               const char *path,
                               const struct MilaneDimension *dimensions,
                               size_t dimension_count,
                               struct MilaneGraph **graph);

// How many ports of one kind the graph has.
MilaneStatus milane_graph_port_count(const struct MilaneGraph *graph,
                                     MilanePortKind kind,
                                     size_t *count);

// Describes one port.
MilaneStatus milane_graph_port(const struct MilaneGraph *graph,
                               MilanePortKind kind,
                               size_t index,
                               struct MilanePort *port);

// Makes a zeroed tensor for one port, in the layout that the device wants there. `type` may be
// null for a port of fixed shape; otherwise it gives the shape, which is also the capacity.
MilaneStatus milane_graph_tensor(const struct MilaneGraph *graph,
                                 MilanePortKind kind,
                                 size_t index,
                                 const struct MilaneType *type,
                                 struct MilaneTensor **tensor);

// Runs the graph with a tensor for each port, in order, and returns when it is done. An output
// with a named dimension is resized within its capacity.
MilaneStatus milane_graph_dispatch(const struct MilaneGraph *graph,
                                   struct MilaneTensor *const *inputs,
                                   size_t input_count,
                                   struct MilaneTensor *const *outputs,
                                   size_t output_count,
                                   struct MilaneTensor *const *states,
                                   size_t state_count);

// Frees a graph. Its tensors stay.
MilaneStatus milane_graph_free(struct MilaneGraph *graph);

// Loads a model on a device of its own. `options` may be null.
MilaneStatus milane_model_load(const struct MilaneModelSource *source,
                               const struct MilaneOptions *options,
                               struct MilaneModel **model);

// A request for `prompt` with every default.
struct MilaneRequest milane_request(const char *prompt);

// Generates text, and passes it to `on_text` with `user`. `completion` may be null. A model serves
// one request at a time: a second is an error.
MilaneStatus milane_model_generate(const struct MilaneModel *model,
                                   const struct MilaneRequest *request,
                                   MilaneOnText on_text,
                                   void *user,
                                   struct MilaneCompletion *completion);

// Frees a model.
MilaneStatus milane_model_free(struct MilaneModel *model);

// Opens the device "ane", which is the default, or "ane-sim" as some chip. `options` may be null.
MilaneStatus milane_engine_open(const struct MilaneOptions *options, struct MilaneEngine **engine);

// Compiles and loads a program.
MilaneStatus milane_engine_compile(const struct MilaneEngine *engine,
                                   const struct MilaneProgram *program,
                                   struct MilaneKernel **kernel);

// How many compiles have been started. A process is reported to get about 119.
MilaneStatus milane_engine_compiles(const struct MilaneEngine *engine, size_t *count);

// Closes an engine, and frees its kernels.
MilaneStatus milane_engine_close(struct MilaneEngine *engine);

// Replaces an input. `size` must be the one that it was compiled with.
MilaneStatus milane_kernel_write_input(const struct MilaneKernel *kernel,
                                       size_t index,
                                       const void *data,
                                       size_t size);

// Runs the program, and returns when its outputs are complete.
MilaneStatus milane_kernel_evaluate(const struct MilaneKernel *kernel);

// Copies an output. `size` must be the one that it was compiled with.
MilaneStatus milane_kernel_read_output(const struct MilaneKernel *kernel,
                                       size_t index,
                                       void *data,
                                       size_t size);

// The IOSurfaceRef of an input or an output. It lasts as long as the kernel, unless it is retained.
MilaneStatus milane_kernel_iosurface(const struct MilaneKernel *kernel,
                                     MilanePortKind kind,
                                     size_t index,
                                     void **surface);

// Unloads a program.
MilaneStatus milane_kernel_free(struct MilaneKernel *kernel);

// Writes a weight file of `values` in fp16. `size` must be MILANE_BLOB_HEADER + 2 * count.
MilaneStatus milane_blob_f16(const float *values, size_t count, void *file, size_t size);

// Writes a weight file of int8 `values`. `size` must be MILANE_BLOB_HEADER + count.
MilaneStatus milane_blob_int8(const int8_t *values, size_t count, void *file, size_t size);

// Writes a weight file of `values` quantized to int8, and gives the scale that restores them.
// `size` must be MILANE_BLOB_HEADER + count.
MilaneStatus milane_blob_quantized(const float *values,
                                   size_t count,
                                   void *file,
                                   size_t size,
                                   float *scale);

// The message of this thread's latest failure, or "". It lasts until the thread's next failure.
const char *milane_last_error(void);

// Makes a zeroed tensor. Its size is also its capacity.
MilaneStatus milane_tensor_new(const struct MilaneContext *context,
                               const struct MilaneType *type,
                               struct MilaneTensor **tensor);

// The tensor's element type and present shape.
MilaneStatus milane_tensor_type(const struct MilaneTensor *tensor, struct MilaneType *type);

// The size of its elements at its present shape, which reads and writes must give.
MilaneStatus milane_tensor_size(const struct MilaneTensor *tensor, size_t *size);

// Takes another shape within its capacity, with no allocation.
MilaneStatus milane_tensor_resize(const struct MilaneTensor *tensor,
                                  const size_t *shape,
                                  size_t rank);

// Replaces every element by `size` bytes of row-major `data`, aligned for the element type.
MilaneStatus milane_tensor_write(const struct MilaneTensor *tensor, const void *data, size_t size);

// Copies every element into `size` bytes of `data`, aligned for the element type.
MilaneStatus milane_tensor_read(const struct MilaneTensor *tensor, void *data, size_t size);

// Makes a tensor of `context` over the memory of one from another context, with no copy. Both
// contexts must be Core ML or the Neural Engine, and keep the tensor in a surface.
MilaneStatus milane_tensor_share(const struct MilaneContext *context,
                                 const struct MilaneTensor *source,
                                 struct MilaneTensor **tensor);

// The IOSurfaceRef that holds the tensor, and the type of the dense elements at its start. It
// lasts as long as the tensor, unless it is retained. Do not touch it during a dispatch.
MilaneStatus milane_tensor_iosurface(const struct MilaneTensor *tensor,
                                     void **surface,
                                     struct MilaneType *stored);

// Makes a Core ML context's tensor over the first bytes of your own IOSurfaceRef, which it
// retains. Finish your own work on the surface before each dispatch that uses the tensor.
MilaneStatus milane_tensor_adopt_iosurface(const struct MilaneContext *context,
                                           void *surface,
                                           const struct MilaneType *type,
                                           struct MilaneTensor **tensor);

// Frees a tensor.
MilaneStatus milane_tensor_free(struct MilaneTensor *tensor);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* MILANE_H */
