//! Training from scratch, full fine-tuning and LoRA: one loop for every device.
//!
//! ```no_run
//! use std::sync::atomic::AtomicBool;
//!
//! use milane_llm::train::{Event, Run, Settings};
//!
//! let settings = Settings { data: vec!["book.txt".into()], ..Settings::default() };
//! let stop = AtomicBool::new(false);
//! let summary = Run::prepare(&settings)?.train(&stop, |event| {
//!     if let Event::Step(step) = event {
//!         println!("{}: {:.3}", step.step, step.loss);
//!     }
//! })?;
//! println!("{summary}");
//! # Ok::<(), milane_llm::Error>(())
//! ```

mod checkpoint;
mod defaults;
mod events;
mod folder;
mod forecast;
mod graphs;
mod network;
mod optimizer;
mod plan;
mod prepare;
mod record;
mod run;
mod sample;
mod schedule;
mod settings;
mod subject;
mod summary;
mod tensorboard;
mod trainer;
mod usage;

pub(crate) use defaults::default_seq;
pub use events::{Event, Outcome, Start, Step, Validation};
pub(crate) use folder::RECORD;
pub use forecast::{Dispatch, Forecast};
pub(crate) use network::Network;
pub(crate) use plan::Plan;
pub use run::Run;
pub use settings::{Conduct, Recipe, Settings};
pub use summary::Summary;
pub use usage::Usage;
