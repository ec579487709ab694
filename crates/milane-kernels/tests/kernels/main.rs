//! Every kernel, at every instruction set that the host has, against plain f64 arithmetic.

mod base;
mod integer;
mod matmul;
mod support;
