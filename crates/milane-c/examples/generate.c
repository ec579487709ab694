// Streams a language model's answer. Usage: generate MODEL PROMPT
#include "check.h"

static bool print(const char *text, void *file) {
    return fputs(text, file) >= 0 && fflush(file) == 0;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    MilaneModelSource source = {.model = argv[1]};
    MilaneModel *model;
    check(milane_model_load(&source, NULL, &model));

    MilaneRequest request = milane_request(argv[2]);
    request.max_tokens = 16;
    request.temperature = 0;
    MilaneCompletion completion;
    check(milane_model_generate(model, &request, print, stdout, &completion));
    fprintf(stderr, "\n[%zu tokens]\n", completion.tokens);
    check(milane_model_free(model));
}
