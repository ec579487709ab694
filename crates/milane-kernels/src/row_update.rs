//! Writes or adds rows at chosen places: a KV cache's new entries, an embedding's gradient.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::arithmetic::{Arithmetic, dispatch_floats, with_arithmetic};
use crate::{Disjoint, Element, Pool, convert, with_scratch};

/// The fewest bytes that are worth a task.
const TASK_BYTES: usize = 64 << 10;

/// `table[rows[i]] = values[i]`, or `+=`. Rows that repeat take effect in order.
#[derive(Clone, Copy, Debug)]
pub struct RowUpdate {
    /// The type of the table and of the values, at least a byte wide.
    pub element: Element,
    /// Elements in a row; not 0.
    pub row_len: usize,
    /// Whether to add.
    pub adds: bool,
}

impl RowUpdate {
    /// Negative rows count from the end, and rows out of range are clamped.
    pub fn run(&self, pool: &Pool, values: &[u8], rows: &[i32], table: &mut [u8]) {
        let width = self.element.bytes(self.row_len);
        assert_eq!(values.len(), rows.len() * width);
        let count = (table.len() / width) as i64;
        let tasks = (values.len() / TASK_BYTES).clamp(1, 2 * pool.threads());
        let table = Disjoint::new(table);
        pool.run(tasks, |task| {
            for (value, &row) in values.chunks(width).zip(rows) {
                let row = i64::from(row).clamp(-count, count - 1).rem_euclid(count) as usize;
                if row % tasks == task {
                    // SAFETY: each row belongs to one task.
                    self.apply(value, unsafe {
                        table.slice(row * width..(row + 1) * width)
                    });
                }
            }
        });
    }

    fn apply(&self, value: &[u8], row: &mut [u8]) {
        let (element, wide, len) = (self.element, self.element.computed_as(), self.row_len);
        if !self.adds {
            row.copy_from_slice(value);
        } else if element == wide {
            add(wide, value, row);
        } else {
            with_scratch(2 * wide.bytes(len), |scratch: &mut [u8]| {
                let (addend, sum) = scratch.split_at_mut(wide.bytes(len));
                convert(len, element, value, wide, addend);
                convert(len, element, row, wide, sum);
                add(wide, addend, sum);
                convert(len, wide, sum, element, row);
            });
        }
    }
}

fn add(element: Element, addend: &[u8], sum: &mut [u8]) {
    with_arithmetic!(element, T => {
        let (addend, sum): (&[T], &mut [T]) = (cast_slice(addend), cast_slice_mut(sum));
        dispatch_floats!(T, for (sum, addend) in sum.iter_mut().zip(addend) {
            *sum = sum.plus(*addend);
        })
    })
}
