// Runs a model with one float input and one float output, both of fixed shape.
// Usage: graph MODEL.onnx [DEVICE]
#include "check.h"

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    MilaneOptions options = {.device = argc > 2 ? argv[2] : NULL};
    MilaneContext *context;
    MilaneGraph *graph;
    MilaneTensor *x, *y;
    check(milane_context_open(&options, &context));
    check(milane_graph_load(context, argv[1], NULL, 0, &graph));
    check(milane_graph_tensor(graph, MILANE_INPUT, 0, NULL, &x));
    check(milane_graph_tensor(graph, MILANE_OUTPUT, 0, NULL, &y));

    size_t x_size, y_size;
    check(milane_tensor_size(x, &x_size));
    check(milane_tensor_size(y, &y_size));
    float *input = malloc(x_size), *output = malloc(y_size);
    for (size_t i = 0; i < x_size / sizeof(float); i++) input[i] = (float)i;

    check(milane_tensor_write(x, input, x_size));
    check(milane_graph_dispatch(graph, &x, 1, &y, 1, NULL, 0));
    check(milane_tensor_read(y, output, y_size));
    for (size_t i = 0; i < y_size / sizeof(float); i++) printf("%g\n", output[i]);

    free(input);
    free(output);
    check(milane_context_close(context));  // frees the graph and the tensors too
}
