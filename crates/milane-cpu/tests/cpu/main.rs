//! The CPU backend, through its public interface.

mod buffers;
mod convolution;
mod dispatch;
mod products;
mod random_graphs;
mod state;
mod support;
mod transformer;
