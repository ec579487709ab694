//! The tools, through their public interface.

mod conformance;
