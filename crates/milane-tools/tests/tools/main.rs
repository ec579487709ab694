//! The tools, through their public interface.

mod bench;
mod conformance;
mod dashboard;
