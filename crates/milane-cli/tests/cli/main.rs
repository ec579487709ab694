//! The `milane` command, run as a user runs it.

mod generating;
mod mistakes;
mod neural_engine;
mod packaging;
mod prefilling;
mod resuming;
mod strangers;
mod training;
mod workshop;
