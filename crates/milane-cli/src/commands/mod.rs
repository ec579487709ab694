//! One file for each subcommand, with its `Args` and its `run`.

mod bench;
mod chat;
mod completions;
mod conformance;
mod convert;
mod data;
mod doctor;
mod eval;
mod export;
mod generate;
mod run;
mod train;
mod watch;

use crate::{Result, Shared};

#[derive(clap::Subcommand)]
pub enum Command {
    Train(Box<train::Args>),
    Generate(generate::Args),
    Chat(chat::Args),
    Eval(eval::Args),
    Export(export::Args),
    Data(data::Args),
    Watch(watch::Args),
    Run(run::Args),
    Convert(convert::Args),
    Doctor(doctor::Args),
    Bench(bench::Args),
    Conformance(conformance::Args),
    Completions(completions::Args),
}

impl Command {
    pub fn run(self, shared: &Shared) -> Result {
        if !matches!(self, Self::Doctor(_)) {
            doctor::probe_if_new(shared)?;
        }
        match self {
            Self::Train(args) => train::run(*args, shared),
            Self::Generate(args) => generate::run(args, shared),
            Self::Chat(args) => chat::run(args, shared),
            Self::Eval(args) => eval::run(args, shared),
            Self::Conformance(args) => conformance::run(args, shared),
            Self::Run(args) => run::run(args, shared),
            Self::Export(args) => export::run(args, shared),
            Self::Data(args) => data::run(args, shared),
            Self::Convert(args) => convert::run(args, shared),
            Self::Doctor(args) => doctor::run(args, shared),
            Self::Watch(args) => watch::run(args, shared),
            Self::Bench(args) => bench::run(args, shared),
            Self::Completions(args) => completions::run(args, shared),
        }
    }
}
