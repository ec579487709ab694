//! The simulators, used as the backends use them.

mod arithmetic;
mod compiler;
mod faults;
mod ports;
mod published;
mod support;
mod syntax;
