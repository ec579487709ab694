// Multiplies 64 numbers by 64 weights on the Neural Engine. Usage: raw [ane|ane-sim]
#include "check.h"

#define WIDTH 64
#define ROW "tensor<fp16, [1, 1, 1, 64]>"

static const char *TEXT =
    "program(1.3) {\n"
    "  func main<ios18>(" ROW " x) {\n"
    "    " ROW " w = const()[name = string(\"w\"), val = " ROW "(\n"
    "      BLOBFILE(path = string(\"@model_path/weights/w.bin\"), offset = uint64(64)))];\n"
    "    " ROW " y = mul(x = x, y = w)[name = string(\"y\")];\n"
    "  } -> (y);\n"
    "}\n";

int main(int argc, char **argv) {
    float weights[WIDTH];
    _Float16 x[WIDTH], y[WIDTH];
    for (int i = 0; i < WIDTH; i++) weights[i] = (float)i, x[i] = 0.5f;
    char file[MILANE_BLOB_HEADER + 2 * WIDTH];
    check(milane_blob_f16(weights, WIDTH, file, sizeof file));

    MilaneOptions options = {.device = argc > 1 ? argv[1] : NULL};
    MilaneWeights w = {"w.bin", file, sizeof file};
    size_t size = sizeof x;
    MilaneProgram program = {TEXT, &w, 1, &size, 1, &size, 1};
    MilaneEngine *engine;
    MilaneKernel *kernel;
    check(milane_engine_open(&options, &engine));
    check(milane_engine_compile(engine, &program, &kernel));

    check(milane_kernel_write_input(kernel, 0, x, sizeof x));
    check(milane_kernel_evaluate(kernel));
    check(milane_kernel_read_output(kernel, 0, y, sizeof y));
    size_t compiles;
    check(milane_engine_compiles(engine, &compiles));
    printf("y[63] = %g after %zu compile\n", (double)y[WIDTH - 1], compiles);
    check(milane_engine_close(engine));  // frees the kernel too
}
