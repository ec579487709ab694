//! Copies between the host and a device.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use milane_graph::{Buffer, HostView, Layout};

use super::place::Side;
use crate::{DataType, Result, Type};

/// `ids` rows of `len` elements, out of a table's `rows`.
#[derive(Clone, Copy)]
pub(super) struct RowShape {
    pub ids: usize,
    pub len: usize,
    pub rows: usize,
}

/// Memory for what cannot be copied in one pass. It grows once, and is then reused.
#[derive(Default)]
pub(super) struct Spare {
    words: Vec<u64>,
    ids: Vec<i32>,
}

impl Spare {
    /// Lends the host's tensor to the device's, which converts it in one pass.
    pub fn copy(
        &mut self,
        from: &Buffer,
        to: &mut Buffer,
        sides: [Side; 2],
        ty: &Type,
    ) -> Result<()> {
        let mut copied = None;
        // A staged weight cannot be mapped, and goes the longer way.
        _ = match sides {
            [Side::Host, _] => {
                from.map(&mut |view| copied = Some(to.write(view.dtype, view.bytes)))
            }
            [_, Side::Host] => {
                to.map_mut(&mut |view| copied = Some(from.read(view.dtype, view.bytes)))
            }
            _ => Ok(()),
        };
        copied.unwrap_or_else(|| {
            let dense = bytes(&mut self.words, ty.bytes());
            from.read(ty.dtype, dense)?;
            to.write(ty.dtype, dense)
        })
    }

    pub fn fetch_rows(
        &mut self,
        table: &Buffer,
        ids: &Buffer,
        to: &mut Buffer,
        shape: RowShape,
    ) -> Result<()> {
        self.read_ids(ids, shape)?;
        let mut result = Ok(());
        table.map(&mut |view| {
            let dense = bytes(&mut self.words, view.dtype.bytes(shape.ids * shape.len));
            for_runs(&view, &self.ids, shape, |packed, stored| {
                dense[packed].copy_from_slice(&view.bytes[stored])
            });
            result = to.write(view.dtype, dense);
        })?;
        result
    }

    pub fn store_rows(
        &mut self,
        from: &Buffer,
        ids: &Buffer,
        table: &mut Buffer,
        shape: RowShape,
    ) -> Result<()> {
        self.read_ids(ids, shape)?;
        let mut result = Ok(());
        table.map_mut(&mut |HostView {
                                 dtype,
                                 layout,
                                 bytes: memory,
                             }| {
            let dense = bytes(&mut self.words, dtype.bytes(shape.ids * shape.len));
            result = from.read(dtype, dense);
            if result.is_ok() {
                for_runs(
                    &HostView {
                        dtype,
                        layout,
                        bytes: (),
                    },
                    &self.ids,
                    shape,
                    |packed, stored| memory[stored].copy_from_slice(&dense[packed]),
                );
            }
        })?;
        result
    }

    fn read_ids(&mut self, ids: &Buffer, shape: RowShape) -> Result<()> {
        self.ids.resize(shape.ids, 0);
        ids.read(DataType::I32, cast_slice_mut(&mut self.ids))
    }
}

fn bytes(words: &mut Vec<u64>, len: usize) -> &mut [u8] {
    words.resize(words.len().max(len.div_ceil(size_of::<u64>())), 0);
    &mut cast_slice_mut(words)[..len]
}

/// Calls `copy` with each unbroken run of the chosen rows: its bytes among those rows, and in the
/// table. As in `gather`, an id is clamped, and a negative one counts from the end.
fn for_runs<B>(
    table: &HostView<B>,
    ids: &[i32],
    shape: RowShape,
    mut copy: impl FnMut(Range<usize>, Range<usize>),
) {
    let (len, stride) = match table.layout {
        Layout::Dense => (usize::MAX, 0),
        Layout::Rows { len, stride } => (len, stride),
    };
    let span =
        |start: usize, count: usize| table.dtype.bytes(start)..table.dtype.bytes(start + count);
    let rows = shape.rows as i64;
    for (index, &id) in ids.iter().enumerate().filter(|_| rows > 0) {
        let (start, mut done) = (
            i64::from(id).clamp(-rows, rows - 1).rem_euclid(rows) as usize * shape.len,
            0,
        );
        while done < shape.len {
            let (row, column) = ((start + done) / len, (start + done) % len);
            let count = (shape.len - done).min(len - column);
            copy(
                span(index * shape.len + done, count),
                span(row * stride + column, count),
            );
            done += count;
        }
    }
}
