/* The most operations a second that the cores' multipliers do, with no memory to wait for.
 * Usage: peak THREADS. Compile it for the CPU, with one of -DF32, -DBF16 and -DINT8. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* One instruction, and the products that it adds to each 32-bit lane of `sum`. */
#if defined(__aarch64__)
#define BYTES 16
#define ADD(sum, x) __asm__ volatile(INSTRUCTION : "+w"(sum) : "w"(x))
#if defined(INT8)
#define INSTRUCTION "sdot %0.4s, %1.16b, %1.16b"
#define PRODUCTS 4
#elif defined(BF16) && defined(__ARM_FEATURE_BF16)
#define INSTRUCTION "bfdot %0.4s, %1.8h, %1.8h"
#define PRODUCTS 2
#else
#define INSTRUCTION "fmla %0.4s, %1.4s, %1.4s"
#define PRODUCTS 1
#endif
#else
#if defined(__AVX512F__)
#define BYTES 64
#else
#define BYTES 32
#endif
#define ADD(sum, x) __asm__ volatile(INSTRUCTION " %1, %1, %0" : "+v"(sum) : "v"(x))
#if defined(INT8) && defined(__AVX512VNNI__)
#define INSTRUCTION "vpdpbusd"
#define PRODUCTS 4
#elif defined(INT8)
/* Summing its pairs takes a second multiplication, so four products count as two. */
#define INSTRUCTION "vpmaddubsw"
#define PRODUCTS 2
#elif defined(BF16) && defined(__AVX512BF16__)
#define INSTRUCTION "vdpbf16ps"
#define PRODUCTS 2
#else
#define INSTRUCTION "vfmadd231ps"
#define PRODUCTS 1
#endif
#endif

typedef float Vector __attribute__((vector_size(BYTES)));
/* Enough sums to hide the latency; rounds of about 10 ms. */
enum { SUMS = BYTES == 32 ? 14 : 24, STEPS = 3000000, ROUNDS = 50 };

static void *multiply(void *unused) {
    Vector x = {0}, sums[SUMS] = {0};
    for (int lane = 0; lane < BYTES / 4; lane++) x[lane] = 0.01f * (lane + 1);
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; i++) ADD(sums[i], x);
    }
    return unused;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    int count = argc > 1 ? atoi(argv[1]) : 1;
    pthread_t threads[count];
    for (int round = 0; round < ROUNDS; round++) {
        double start = seconds();
        for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, multiply, NULL);
        for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
        double operations = 2.0 * PRODUCTS * (BYTES / 4) * SUMS * STEPS * count;
        printf("%s%.0f", round ? ", " : "[", operations / (seconds() - start));
    }
    puts("]");
}
