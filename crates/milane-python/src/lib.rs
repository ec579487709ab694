//! The native module of milane's Python package.
