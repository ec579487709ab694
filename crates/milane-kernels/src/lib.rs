//! SIMD loops, matrix products and the thread pool behind milane's CPU backend.
