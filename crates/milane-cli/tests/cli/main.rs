//! The `milane` command, run as a user runs it.

mod generating;
mod resuming;
mod training;
mod workshop;
