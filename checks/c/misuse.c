// Calls each function of the C interface wrongly. Usage: misuse MODEL.onnx LANGUAGE_MODEL
// The ONNX model takes float[n, 3] and gives float[n, 3].
#include <milane.h>
#include <stdio.h>
#include <string.h>

static int failures;

static void expect(MilaneStatus status, MilaneStatus wanted, const char *words, int line) {
    if (status != wanted || !strstr(milane_last_error(), words)) {
        printf("line %d: status %d, not %d: %s\n", line, status, wanted, milane_last_error());
        failures++;
    }
}

#define OK(call) expect(call, MILANE_OK, "", __LINE__)
#define TRUE(condition) expect(!(condition), MILANE_OK, "", __LINE__)
#define INVALID(call, words) expect(call, MILANE_INVALID_ARGUMENT, words, __LINE__)
#define CLOSED(call) expect(call, MILANE_CLOSED, "closed or freed", __LINE__)
#define UNSUPPORTED(call, words) expect(call, MILANE_NOT_SUPPORTED, words, __LINE__)
#define FLOATS(...) \
    &(MilaneType) { MILANE_FLOAT32, 2, {__VA_ARGS__} }

static void contexts(void) {
    MilaneContext *context = NULL;
    const char *name;
    TRUE(*milane_last_error() == '\0' && strchr(milane_version(), '.'));
    INVALID(milane_context_open(NULL, NULL), "`context` is null");
    INVALID(milane_context_open(&(MilaneOptions){.device = "tpu"}, &context), "not one of auto");
    INVALID(milane_context_open(&(MilaneOptions){.precision = "\xff"}, &context), "not UTF-8");
    INVALID(milane_context_open(&(MilaneOptions){.compute_units = "npu"}, &context), "npu");
    UNSUPPORTED(milane_context_open(&(MilaneOptions){.device = "ane"}, &context), "Apple silicon");
    TRUE(context == NULL);
    INVALID(milane_context_device(NULL, &name), "context is null");
    OK(milane_context_close(NULL));

    OK(milane_context_open(NULL, &context));
    OK(milane_context_device(context, &name));
    TRUE(!strcmp(name, "cpu"));
    OK(milane_context_close(context));
    CLOSED(milane_context_close(context));
    CLOSED(milane_context_device(context, &name));
}

static void tensors(MilaneContext *context) {
    MilaneTensor *tensor, *other;
    MilaneType type;
    float data[7] = {1, 2, 3, 4, 5, 6};
    void *surface;
    INVALID(milane_tensor_new(context, NULL, &tensor), "`type` is null");
    INVALID(milane_tensor_new(context, &(MilaneType){99, 0, {0}}, &tensor), "MilaneDataType");
    INVALID(milane_tensor_new(context, &(MilaneType){MILANE_INT8, 9, {0}}, &tensor), "rank 9");
    INVALID(milane_tensor_new(context, FLOATS(-1, 3), &tensor), "a length for each axis");
    INVALID(milane_tensor_new(context, FLOATS(INT64_MAX, INT64_MAX), &tensor), "more than");

    OK(milane_tensor_new(context, FLOATS(2, 3), &tensor));
    INVALID(milane_tensor_write(tensor, data, 28), "24 bytes, not 28");
    INVALID(milane_tensor_read(tensor, data, 20), "24 bytes, not 20");
    INVALID(milane_tensor_read(tensor, data, SIZE_MAX), "cannot have");
    INVALID(milane_tensor_write(tensor, NULL, 24), "`data` is null");
    INVALID(milane_tensor_write(tensor, (char *)data + 1, 24), "not aligned");
    INVALID(milane_tensor_write((MilaneTensor *)context, data, 24), "not that of a tensor");
    INVALID(milane_tensor_free((MilaneTensor *)context), "not that of a tensor");
    INVALID(milane_tensor_resize(tensor, (size_t[]){7}, 1), "does not fit");
    INVALID(milane_tensor_adopt_iosurface(context, NULL, FLOATS(2, 3), &other), "`surface` is null");
    UNSUPPORTED(milane_tensor_iosurface(tensor, &surface, &type), "Apple's systems");

    OK(milane_tensor_share(context, tensor, &other));
    OK(milane_tensor_write(tensor, data, 24));
    OK(milane_tensor_free(tensor));
    CLOSED(milane_tensor_type(tensor, &type));
    OK(milane_tensor_resize(other, (size_t[]){2}, 1));
    OK(milane_tensor_read(other, data + 4, 8));
    TRUE(data[4] == 1 && data[5] == 2);
}

static void graphs(const char *path) {
    MilaneContext *context, *another;
    MilaneGraph *graph;
    MilaneTensor *x, *y, *foreign, *none = NULL;
    MilanePort port;
    size_t count;
    OK(milane_context_open(&(MilaneOptions){.device = "coreml-sim"}, &context));
    OK(milane_context_open(NULL, &another));
    tensors(context);
    INVALID(milane_graph_load(context, NULL, NULL, 0, &graph), "`path` is null");
    INVALID(milane_graph_load(context, path, NULL, 1, &graph), "`dimensions` is null");
    expect(milane_graph_load(context, "none.onnx", NULL, 0, &graph), MILANE_BAD_FILE, "none", __LINE__);

    OK(milane_graph_load(context, path, NULL, 0, &graph));
    OK(milane_graph_port(graph, MILANE_INPUT, 0, &port));
    TRUE(!strcmp(port.name, "x") && port.type.shape[0] == -1 && port.type.shape[1] == 3);
    INVALID(milane_graph_port(graph, MILANE_STATE, 0, &port), "no port 0");
    INVALID(milane_graph_port_count(graph, -1, &count), "MilanePortKind");
    INVALID(milane_graph_tensor(graph, MILANE_INPUT, 0, NULL, &x), "needs a `type`");
    OK(milane_graph_tensor(graph, MILANE_INPUT, 0, FLOATS(2, 3), &x));
    OK(milane_graph_tensor(graph, MILANE_OUTPUT, 0, FLOATS(8, 3), &y));
    OK(milane_tensor_new(another, FLOATS(2, 3), &foreign));
    INVALID(milane_graph_dispatch(graph, NULL, 1, &y, 1, NULL, 0), "`inputs` is null");
    INVALID(milane_graph_dispatch(graph, &none, 1, &y, 1, NULL, 0), "tensor is null");
    INVALID(milane_graph_dispatch(graph, &x, 1, &y, 0, NULL, 0), "0 were given");
    INVALID(milane_graph_dispatch(graph, &x, 1, &x, 1, NULL, 0), "bound to both");
    INVALID(milane_graph_dispatch(graph, &foreign, 1, &y, 1, NULL, 0), "another context");
    OK(milane_graph_dispatch(graph, &x, 1, &y, 1, NULL, 0));
    OK(milane_tensor_size(y, &count));
    TRUE(count == 24);

    OK(milane_context_close(context));
    CLOSED(milane_graph_dispatch(graph, &x, 1, &y, 1, NULL, 0));
    CLOSED(milane_tensor_size(x, &count));
    CLOSED(milane_tensor_new(context, FLOATS(2, 3), &x));
    CLOSED(milane_graph_free(graph));
    OK(milane_tensor_size(foreign, &count));
    OK(milane_context_close(another));
}

static void engines(void) {
    MilaneEngine *engine;
    MilaneKernel *kernel;
    size_t size = 128;
    float values[2] = {-254, 2}, scale;
    int8_t file[MILANE_BLOB_HEADER + 2];
    UNSUPPORTED(milane_engine_open(NULL, &engine), "Apple silicon");
    OK(milane_engine_open(&(MilaneOptions){.device = "ane-sim", .chip = "m1"}, &engine));
    INVALID(milane_engine_compile(engine, NULL, &kernel), "`program` is null");
    INVALID(milane_engine_compile(engine, &(MilaneProgram){0}, &kernel), "`text` is null");
    MilaneProgram program = {"program(", NULL, 0, &size, 1, &size, 1};
    expect(milane_engine_compile(engine, &program, &kernel), MILANE_DEVICE_FAILED, "invalid", __LINE__);
    INVALID(milane_kernel_evaluate(NULL), "kernel is null");
    INVALID(milane_kernel_read_output((MilaneKernel *)engine, 0, file, 2), "not that of a kernel");
    INVALID(milane_blob_f16(values, 2, file, sizeof file), "132 bytes, not 130");
    INVALID(milane_blob_int8(NULL, 2, file, sizeof file), "`values` is null");
    OK(milane_blob_quantized(values, 2, file, sizeof file, &scale));
    TRUE(scale == 2 && file[MILANE_BLOB_HEADER] == -127 && file[MILANE_BLOB_HEADER + 1] == 1);
    OK(milane_engine_close(engine));
    CLOSED(milane_engine_compiles(engine, &size));
}

// Uses the model from its own callback, frees it there, and breaks off.
static bool meddle(const char *text, void *model) {
    MilaneRequest request = milane_request(text);
    INVALID(milane_model_generate(model, &request, meddle, model, NULL), "already generating");
    OK(milane_model_free(model));
    return false;
}

static void models(const char *path) {
    MilaneModel *model;
    MilaneCompletion completion;
    MilaneRequest request = milane_request(NULL);
    INVALID(milane_model_load(NULL, NULL, &model), "`source` is null");
    INVALID(milane_model_load(&(MilaneModelSource){0}, NULL, &model), "`model` is null");
    INVALID(milane_model_load(&(MilaneModelSource){path, .quantize = "q2"}, NULL, &model), "q2");
    OK(milane_model_load(&(MilaneModelSource){path}, NULL, &model));
    INVALID(milane_model_generate(model, &request, meddle, model, NULL), "`prompt` is null");
    request.prompt = "to be";
    INVALID(milane_model_generate(model, &request, NULL, NULL, NULL), "`on_text` is null");
    request.top_p = 7;
    INVALID(milane_model_generate(model, &request, meddle, model, NULL), "7");
    request.top_p = -1;
    OK(milane_model_generate(model, &request, meddle, model, &completion));
    TRUE(completion.finish == MILANE_CANCELLED && completion.tokens == 1);
    CLOSED(milane_model_generate(model, &request, meddle, model, NULL));
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    contexts();
    graphs(argv[1]);
    engines();
    models(argv[2]);
    return failures != 0;
}
