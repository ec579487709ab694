//! The loop over the tiles of a product whose operands are in the micro-kernel's form.
//!
//! A group of `b`'s panels stays in a core's second-level cache while the rows of `a` stream past
//! it. Each tile asks for what comes after it, so that the multipliers never wait for memory.

use std::{mem::MaybeUninit, ops::Range, ptr};

use super::{
    Epilogue, Packed,
    epilogue::Ending,
    fetch::{Fetch, Lines},
    lhs::Rows,
    tile::{Kernel, MAX_COLUMNS, ROWS, Tile},
};
use crate::{MatrixMut, Pool};

/// The steps of full tiles that make a task: a few microseconds, so that threads finish together.
const TASK_STEPS: usize = 1536;
/// The fewest tasks for each thread, and the most: past that, setting them up costs more than the
/// wait for the last one.
const TASKS_PER_THREAD: (usize, usize) = (8, 64);
/// A tile with fewer steps is over before its own output could arrive, and asks for a later one.
const FEW_STEPS: usize = 48;
/// The fewest rows whose products hide the fetching of `b`.
const BAND_ROWS: usize = 48;

/// One term of a product.
#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    pub kernel: Kernel,
    pub a: Rows<'a>,
    pub b: Packed<'a>,
}

pub(super) struct Block<'a> {
    pub main: Term<'a>,
    pub low_rank: Option<Term<'a>>,
    pub epilogue: Epilogue<'a>,
    pub out: MatrixMut<'a>,
    pub lanes: usize,
    /// The columns of a full tile.
    pub width: usize,
    /// Whether the output is unlikely to be in a near cache already.
    pub cold_output: bool,
}

#[repr(align(64))]
struct Sums(MaybeUninit<[f32; ROWS * MAX_COLUMNS]>);

/// A term's tile, and where its next ones lie within a run of panels.
struct Cursor<'a> {
    term: &'a Term<'a>,
    tile: Tile<'a>,
    first: (*const u8, usize),
    /// The last panel may be narrower, which changes its step and where a later row starts in it.
    last: (*const u8, usize),
    panel_bytes: usize,
    panels: usize,
}

impl<'a> Cursor<'a> {
    fn new(term: &'a Term<'a>, panels: &Range<usize>, width: usize) -> Self {
        let (a, b) = (&term.a, &term.b);
        let (first, last) = (
            b.panel(panels.start * width),
            b.panel((panels.end - 1) * width),
        );
        let tile = Tile {
            taps: a.taps,
            tap_unit: a.unit,
            span: term.kernel.span,
            ..Tile::new(a.steps, term.kernel.row_step())
        };
        let panel_bytes = b.panel_bytes(width);
        Self {
            term,
            tile,
            first,
            last,
            panel_bytes,
            panels: panels.len(),
        }
    }

    #[inline(always)]
    fn go_to_rows(&mut self, rows: Range<usize>) {
        self.tile.rows = rows.len();
        for (index, pointer) in self.tile.a.iter_mut().enumerate() {
            *pointer = self.term.a.row(rows.start + index);
        }
    }

    #[inline(always)]
    fn go_to_panel(&mut self, index: usize, vectors: usize) {
        self.tile.vectors = vectors;
        let (start, step) = self.first;
        (self.tile.b, self.tile.b_step) = if index + 1 == self.panels {
            self.last
        } else {
            (start.wrapping_add(index * self.panel_bytes), step)
        };
    }
}

impl Block<'_> {
    /// Runs every tile, in groups of at most `group` columns.
    pub fn run(&self, pool: &Pool, group: usize) {
        let (tiles, panels) = (
            self.out.rows.div_ceil(ROWS),
            self.out.columns.div_ceil(self.width),
        );
        let bands = self.bands(pool);
        let (all_tiles, tiles) = (tiles, tiles / bands);
        let (mut groups, mut row_tasks) = (panels.div_ceil(group / self.width), 1);
        if pool.threads() > 1 {
            let tile_steps = self
                .main
                .b
                .depth
                .div_ceil(self.main.kernel.format.step().min(4))
                .max(1);
            let (fewest, most) = TASKS_PER_THREAD;
            let wanted = pool.threads() * fewest / bands;
            row_tasks = (tiles * panels * tile_steps)
                .div_ceil(groups * TASK_STEPS)
                .min((pool.threads() * most).div_ceil(bands * groups))
                .min(tiles);
            groups = groups.max(wanted.div_ceil(row_tasks)).min(panels);
            row_tasks = row_tasks.max(wanted / 2 / groups).min(tiles);
        }
        // A thread's consecutive tasks share their band, and most of them their columns.
        pool.run(bands * groups * row_tasks, |task| {
            let cut = |all: Range<usize>, parts: usize, index: usize| {
                all.start + index * all.len() / parts..all.start + (index + 1) * all.len() / parts
            };
            let band = cut(0..all_tiles, bands, task / row_tasks / groups);
            self.run_tiles(
                band.clone(),
                cut(band, row_tasks, task % row_tasks),
                cut(0..panels, groups, task / row_tasks % groups),
            );
        });
    }

    /// Into how many bands the rows are cut. A thread that keeps to one band finds the rows that it
    /// wrote in the step before in its own cache, at the price of reading all of `b`.
    fn bands(&self, pool: &Pool) -> usize {
        (self.out.rows / BAND_ROWS).clamp(1, pool.threads())
    }

    /// Runs some tiles of a band.
    fn run_tiles(&self, band: Range<usize>, tiles: Range<usize>, panels: Range<usize>) {
        let (m, n) = (self.out.rows, self.out.columns);
        let ending = self
            .epilogue
            .ending(&self.out)
            .filter(|ending| self.main.kernel.can_end() || !ending.addend.is_narrow());
        let mut main = Cursor::new(&self.main, &panels, self.width);
        let mut low_rank = self
            .low_rank
            .as_ref()
            .map(|term| Cursor::new(term, &panels, self.width));
        let steps = self.main.a.steps * self.main.a.taps.len();
        main.tile.scale = self.epilogue.scale;
        // Between them, the tiles of one panel fetch its counterpart in the next group.
        let most = 16 * self.main.kernel.format.step_bytes();
        main.tile.ahead_step = main.first.1.div_ceil(band.len()).min(most);
        let last_ahead = self.main.b.end().wrapping_sub(main.tile.ahead_step * steps);
        let lag = Fetch::lag(self.main.a.steps * main.tile.a_step);
        // A shallow tile whose output is at hand would spend longer asking than waiting.
        if m > ROWS && (steps >= FEW_STEPS || self.cold_output) {
            main.tile.fetch.period = Fetch::period(steps, main.tile.a_step);
        }
        let rows_ahead = if self.main.b.depth < 2 * FEW_STEPS {
            ROWS
        } else {
            0
        };
        let cold = self.cold_output.then(|| {
            [
                self.out.raw_lines(),
                self.epilogue.residual_lines(&self.out),
            ]
        });
        let mut sums = Sums(MaybeUninit::uninit());
        for index in tiles {
            let rows = index * ROWS..m.min((index + 1) * ROWS);
            main.go_to_rows(rows.clone());
            let next = if index + 1 < band.end {
                rows.end
            } else {
                band.start * ROWS
            };
            for (row, pointer) in main.tile.fetch.a.iter_mut().enumerate() {
                *pointer = self.main.a.row((next + row).min(m - 1)).wrapping_sub(lag);
            }
            if let Some(cursor) = &mut low_rank {
                cursor.go_to_rows(rows.clone());
            }
            let ahead = panels.len() * main.panel_bytes
                + (index - band.start) * main.tile.ahead_step * steps;
            for (place, panel) in panels.clone().enumerate() {
                let columns = panel * self.width..n.min((panel + 1) * self.width);
                let vectors = (columns.len() + self.lanes - 1) >> self.lanes.trailing_zeros();
                main.go_to_panel(place, vectors);
                main.tile.ahead = main.tile.b.wrapping_add(ahead).min(last_ahead);
                if let Some(cold) = &cold {
                    main.tile.fetch.lines =
                        cold.map(|lines| lines.from(rows.start + rows_ahead, columns.start));
                }
                let second = low_rank.as_mut().map(|cursor| {
                    cursor.go_to_panel(place, vectors);
                    (&cursor.term.kernel, &mut cursor.tile)
                });
                let ending = ending
                    .as_ref()
                    .filter(|_| columns.len() == vectors * self.lanes);
                let sums = sums.0.as_mut_ptr().cast();
                // SAFETY: each tile is run once, and its factors have just been set.
                unsafe {
                    self.run_tile(&mut main.tile, second, ending, sums, rows.clone(), columns)
                };
            }
        }
    }

    /// Runs a tile's terms. The last writes straight to the output, if there is an `ending` for it.
    ///
    /// # Safety
    /// The tiles' factors must be valid, `sums` must hold a tile, and the output must be this task's.
    #[inline(always)]
    unsafe fn run_tile(
        &self,
        main: &mut Tile,
        second: Option<(&Kernel, &mut Tile)>,
        ending: Option<&Ending>,
        sums: *mut f32,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let (kernel, stride) = (&self.main.kernel, main.vectors * self.lanes);
        let to_sums = |tile: &mut Tile| {
            (tile.out, tile.out_stride, tile.is_bf16) = (sums, stride, false);
            (tile.bias, tile.clamp) = (ptr::null(), None);
        };
        let to_output = |tile: &mut Tile, ending: &Ending| {
            let out = self.out.raw_lines().from(rows.start, columns.start);
            (tile.out, tile.out_stride, tile.is_bf16) =
                (out.start.cast_mut().cast(), self.out.stride, ending.is_bf16);
            tile.bias = ending
                .bias
                .map_or(ptr::null(), |bias| bias.wrapping_add(columns.start));
            tile.clamp = ending.clamp;
        };
        main.add(ending.map_or(Lines::ZEROS, |ending| {
            ending.addend.from(rows.start, columns.start)
        }));
        // Terms that take the same kernel are summed in its registers.
        let joins = |other: &Kernel| other.format == kernel.format && self.epilogue.scale == 1.0;
        let second = match second {
            Some((other, tile)) if joins(other) => {
                main.then = ptr::from_ref(tile).cast();
                None
            }
            apart => apart,
        };
        // SAFETY: the caller vouches for the tiles. With an ending, the output and what is added to
        // it hold whole vectors.
        unsafe {
            if let Some(ending) = ending.filter(|_| second.is_none() && kernel.can_end()) {
                to_output(main, ending);
                return (kernel.run)(main);
            }
            to_sums(main);
            (kernel.run)(main);
            if let Some((kernel, second)) = second {
                (second.addend, second.addend_stride) = (sums, stride);
                match ending {
                    Some(ending) => to_output(second, ending),
                    None => to_sums(second),
                }
                (kernel.run)(second);
            } else if let Some(ending) = ending {
                let mut empty = Tile {
                    rows: main.rows,
                    vectors: main.vectors,
                    addend: sums,
                    addend_stride: stride,
                    ..Tile::new(0, 4)
                };
                to_output(&mut empty, ending);
                (Kernel::for_endings().run)(&empty);
            }
            if ending.is_none() {
                let sums = std::slice::from_raw_parts(sums, rows.len() * stride);
                let mut out = self.out.share(rows.clone(), columns.clone());
                self.epilogue
                    .block(rows, columns)
                    .finish(sums, stride, &mut out);
            }
        }
    }
}

impl MatrixMut<'_> {
    #[inline(always)]
    fn raw_lines(&self) -> Lines {
        Lines::new(self.raw(), self.stride)
    }
}
