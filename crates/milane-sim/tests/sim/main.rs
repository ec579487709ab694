//! The simulators, used as the backends use them.

mod arithmetic;
mod compiler;
mod coreml;
mod faults;
mod lowering;
mod ports;
mod published;
mod support;
mod syntax;
