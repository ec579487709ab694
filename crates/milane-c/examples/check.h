// Ends the program with milane's message if a call fails.
#include <milane.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(MilaneStatus status) {
    if (status != MILANE_OK) {
        fprintf(stderr, "error %d: %s\n", status, milane_last_error());
        exit(1);
    }
}
