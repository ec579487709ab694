//! Closing a function: dead values go, and the rest get names.

use super::Builder;
use crate::error::require;
use crate::name::free_prefix;
use crate::{Definition, Function, Op, Result, Var, is_legal_name};

impl Builder {
    /// Ends the function. Values that reach no output or state are dropped, **unread inputs
    /// included**, since Apple's loaders refuse them: bind what [`Function::inputs`] lists.
    pub fn finish(mut self) -> Result<Function> {
        self.drop_dead_values();
        let outputs = std::mem::take(&mut self.outputs);
        self.finish_as_written(outputs)
    }

    /// Ends the function with `outputs`, and drops nothing. This is for parsers.
    pub fn finish_as_written(mut self, outputs: Vec<Var>) -> Result<Function> {
        let name = self.name;
        require!(is_legal_name(&name), "{name:?} is not a legal MIL name");
        require!(!outputs.is_empty(), "function '{name}' has no output");
        let prefix = free_prefix("v", self.names.keys().map(String::as_str));
        for (index, value) in self.values.iter_mut().enumerate() {
            if value.name.is_empty() {
                value.name = format!("{prefix}{index}");
            }
        }
        Ok(Function {
            name,
            values: self.values,
            outputs,
        })
    }

    fn drop_dead_values(&mut self) {
        let mut live = vec![false; self.values.len()];
        self.outputs.iter().for_each(|output| live[output.0] = true);
        for (index, value) in self.values.iter_mut().enumerate().rev() {
            if let Definition::Op(op) = &mut value.definition {
                live[index] |= matches!(op, Op::WriteState { .. });
                if live[index] {
                    op.for_each_var(&mut |var| live[var.0] = true);
                }
            }
        }
        let mut moved = vec![Var(0); live.len()];
        for (index, mut value) in std::mem::take(&mut self.values).into_iter().enumerate() {
            if live[index] {
                if let Definition::Op(op) = &mut value.definition {
                    op.for_each_var(&mut |var| *var = moved[var.0]);
                }
                moved[index] = Var(self.values.len());
                self.values.push(value);
            }
        }
        self.outputs
            .iter_mut()
            .for_each(|output| *output = moved[output.0]);
    }
}
