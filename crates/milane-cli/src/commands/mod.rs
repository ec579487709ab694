//! One file for each subcommand, with its `Args` and its `run`.

mod completions;

use crate::{Result, Shared};

#[derive(clap::Subcommand)]
pub enum Command {
    Completions(completions::Args),
}

impl Command {
    pub fn run(self, shared: &Shared) -> Result {
        match self {
            Self::Completions(args) => completions::run(args, shared),
        }
    }
}
