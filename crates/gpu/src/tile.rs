//! Chooses block sizes and the number of warps, by heuristics. One Triton program handles a block
//! of the grid's points, and runs each loop a block of iterations at a time.

use firesteel_ir::kernel::{Address, Axis, Kernel, Loop, Statement};
use firesteel_ir::walk::{loaded, loops, points, step, visit};
use firesteel_ir::{Shapes, Size};

/// A row of up to this many elements stays in registers between loops (a persistent reduction).
pub const MAX_PERSISTENT_ROW: i64 = 2048;
/// Enough programs to keep every multiprocessor of a large GPU busy.
pub const ENOUGH_PROGRAMS: i64 = 256;
/// The usual number of elements in a tile.
const TILE: i64 = 1024;
const SMALLEST_TILE: i64 = 256;
/// This many consecutive elements fill a coalesced memory transaction.
const RUN: i64 = 32;
const SMALLEST_VARYING_BLOCK: i64 = 8;
const THREADS_PER_WARP: i64 = 32;
/// With more warps, a thread could not use all 255 registers.
const MOST_WARPS: i64 = 8;
/// A kernel with more statements than this gives each thread fewer elements.
const MANY_STATEMENTS: usize = 96;

pub struct Tile<'a> {
    kernel: &'a Kernel,
    shapes: &'a Shapes,
    /// The number of grid points that one program handles.
    pub points: i64,
    /// The most iterations of a loop that are taken at once.
    iterations: i64,
    pub warps: i64,
}

impl<'a> Tile<'a> {
    pub fn choose(kernel: &'a Kernel, shapes: &'a Shapes) -> Self {
        let grid = covering(&points(kernel, &kernel.grid), shapes);
        let blocked = loops(&kernel.body)
            .flat_map(|outer| loops(&outer.body).chain([outer]))
            .filter(|it| !is_serial(it));
        let rows: Vec<Size> = blocked.map(|inner| points(kernel, &inner.axes)).collect();
        let row = rows.iter().map(|row| covering(row, shapes)).max().unwrap_or(1);
        let is_held = row <= MAX_PERSISTENT_ROW && rows.iter().all(|row| row.as_const().is_some());
        let (mut block, iterations) = match walks_columns(kernel) {
            true => (grid.min(RUN.max(TILE / row)), row.min(TILE / grid.min(RUN))),
            false if is_held => (grid.min((TILE / row).max(1)), row),
            false => (grid.min((TILE / row).max(1)), row.min(TILE)),
        };
        let narrowest = if walks_columns(kernel) { RUN } else { 1 };
        while block > narrowest
            && block * iterations > SMALLEST_TILE
            && grid / block < ENOUGH_PROGRAMS
        {
            block /= 2;
        }
        let mut statements = 0;
        visit(&kernel.body, &mut |_| statements += 1);
        let per_thread =
            if block * iterations < TILE || statements > MANY_STATEMENTS { 4 } else { 8 };
        let warps = (block * iterations / per_thread / THREADS_PER_WARP).clamp(1, MOST_WARPS);
        Tile { kernel, shapes, points: block, iterations, warps }
    }

    /// The tile of an element-wise kernel that serves grids of many lengths.
    pub fn for_any_length(kernel: &'a Kernel, shapes: &'a Shapes) -> Self {
        Tile { kernel, shapes, points: TILE, iterations: 1, warps: TILE / 8 / THREADS_PER_WARP }
    }

    /// How many iterations of this loop are taken at once.
    pub fn iterations(&self, inner: &Loop) -> i64 {
        if is_serial(inner) {
            1
        } else {
            covering(&points(self.kernel, &inner.axes), self.shapes).min(self.iterations)
        }
    }

    pub fn programs(&self) -> Size {
        (points(self.kernel, &self.kernel.grid) + (self.points - 1)).floor_div(&self.points.into())
    }
}

/// Whether the loop must run one iteration at a time.
fn is_serial(inner: &Loop) -> bool {
    inner.ordered || loops(&inner.body).next().is_some()
}

/// The hint of `count`, rounded up to a power of two. A symbolic count may later be far larger than
/// its hint, so it gets a minimum.
fn covering(count: &Size, shapes: &Shapes) -> i64 {
    let least = if count.as_const().is_some() { 1 } else { SMALLEST_VARYING_BLOCK };
    (shapes.hint(count).clamp(least, 1 << 40) as u64).next_power_of_two() as i64
}

pub fn addresses(body: &[Statement]) -> Vec<&Address> {
    let mut addresses = Vec::new();
    visit(body, &mut |statement| match statement {
        Statement::Store(address, ..) => addresses.push(address),
        other => addresses.extend(loaded(other)),
    });
    addresses
}

/// Whether the kernel's loops run down columns, as in `x.sum(0)`. Their accesses are then mostly
/// contiguous along the grid's last axis, and not along the loop's.
fn walks_columns(kernel: &Kernel) -> bool {
    let Some(&across) = kernel.grid.last() else { return false };
    let mut votes = 0;
    for inner in loops(&kernel.body).filter(|inner| !is_serial(inner)) {
        let is_near = |address: &Address, axis: &Axis| step(&address.index, *axis).is(1);
        let moves =
            |address: &&Address| inner.axes.iter().any(|&axis| !step(&address.index, axis).is(0));
        for address in
            addresses(&inner.body).into_iter().filter(|it| it.indirect.is_some() || moves(it))
        {
            // Column accesses get more votes. A tile that is shaped for columns handles rows
            // tolerably, but a tile that is shaped for rows handles columns very badly.
            votes += 4 * i32::from(is_near(address, &across));
            votes -= i32::from(inner.axes.last().is_some_and(|axis| is_near(address, axis)));
        }
    }
    votes > 0
}
