//! Ops, gradients and rewrites, computed on the CPU backend.

mod cases;
mod definitions;
mod files;
mod gradients;
mod limits;
mod random_graphs;
mod rewrites;
mod samples;
mod support;
