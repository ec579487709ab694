// Prints the median time of a dispatch through the C interface, in milliseconds.
// Usage: dispatch MODEL.onnx INPUTS THREADS CALLS. The model has one output, and fixed shapes.
#include <time.h>

#include "check.h"

enum { MOST_INPUTS = 8, TURNS = 9 };

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    if (argc != 5 || atoi(argv[2]) > MOST_INPUTS) return 2;
    int count = atoi(argv[2]), calls = atoi(argv[4]);
    MilaneOptions options = {.device = "cpu", .threads = atoi(argv[3])};
    MilaneContext *context;
    MilaneGraph *graph;
    MilaneTensor *inputs[MOST_INPUTS], *output;
    check(milane_context_open(&options, &context));
    check(milane_graph_load(context, argv[1], NULL, 0, &graph));
    for (int i = 0; i < count; i++) check(milane_graph_tensor(graph, MILANE_INPUT, i, NULL, &inputs[i]));
    check(milane_graph_tensor(graph, MILANE_OUTPUT, 0, NULL, &output));

    double means[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        double start = now_ms();
        for (int i = 0; i < calls; i++) check(milane_graph_dispatch(graph, inputs, count, &output, 1, NULL, 0));
        means[turn] = (now_ms() - start) / calls;
    }
    qsort(means, TURNS, sizeof *means, ascending);
    printf("%g\n", means[TURNS / 2]);
    check(milane_context_close(context));
}
