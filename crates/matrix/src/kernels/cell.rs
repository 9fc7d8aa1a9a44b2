//! The element-wise part of an LSTM's step, and its gradient. All views are indexed by batch and
//! feature. The gates are in PyTorch's order: input, forget, candidate, output.

use super::Kernels;
use super::vector::Single;
use crate::view::{View, ViewMut};

#[derive(Clone, Copy)]
pub struct Cell<'a> {
    /// The gates' sums, which become their activations.
    pub gates: ViewMut<'a, 2>,
    /// It is updated in place.
    pub cell: ViewMut<'a, 2>,
    pub hidden: ViewMut<'a, 2>,
}

#[derive(Clone, Copy)]
pub struct CellGradient<'a> {
    pub gates: View<'a, 2>,
    pub earlier_cell: View<'a, 2>,
    pub cell: View<'a, 2>,
    /// The hidden state's gradient, as two terms.
    pub of_hidden: [View<'a, 2>; 2],
    /// The cell's gradient, which becomes that of the earlier cell.
    pub of_cell: ViewMut<'a, 2>,
    pub of_sums: ViewMut<'a, 2>,
}

#[inline(always)]
unsafe fn load_gates<V: Single>(first: *const f32, width: usize, lanes: usize) -> [V; 4] {
    let mut gates = [V::zero(); 4];
    for gate in 0..4 {
        gates[gate] = V::load_first(first.add(gate * width), lanes);
    }
    gates
}

#[inline(always)]
unsafe fn store_gates<V: Single>(gates: [V; 4], first: *mut f32, width: usize, lanes: usize) {
    for gate in 0..4 {
        gates[gate].store_first(first.add(gate * width), lanes);
    }
}

#[inline(always)]
pub unsafe fn step<V: Single>(job: &mut Cell) {
    let job = *job;
    let [rows, width] = job.cell.sizes();
    for row in 0..rows {
        for at in (0..width).step_by(V::LANES) {
            let lanes = (width - at).min(V::LANES);
            let gates = job.gates.address(row, at);
            let [admit, forget, candidate, show] = load_gates::<V>(gates, width, lanes);
            let active @ [admit, forget, candidate, show] =
                [admit.sigmoid(), forget.sigmoid(), candidate.tanh(), show.sigmoid()];
            store_gates(active, gates, width, lanes);
            let earlier = V::load_first(job.cell.address(row, at), lanes);
            let cell = forget.mul_add(earlier, admit.mul(candidate));
            cell.store_first(job.cell.address(row, at), lanes);
            show.mul(cell.tanh()).store_first(job.hidden.address(row, at), lanes);
        }
    }
}

#[inline(always)]
pub unsafe fn gradient<V: Single>(job: &mut CellGradient) {
    let job = *job;
    let [rows, width] = job.cell.sizes();
    let one = V::splat(1.0);
    for row in 0..rows {
        for at in (0..width).step_by(V::LANES) {
            let lanes = (width - at).min(V::LANES);
            macro_rules! load {
                ($view:expr) => {
                    V::load_first($view.address(row, at), lanes)
                };
            }
            let [admit, forget, candidate, show] =
                load_gates::<V>(job.gates.address(row, at), width, lanes);
            let shown = load!(job.cell).tanh();
            let of_hidden = load!(job.of_hidden[0]).add(load!(job.of_hidden[1]));
            let of_cell =
                of_hidden.mul(show).mul_add(one.sub(shown.mul(shown)), load!(job.of_cell));
            let of_sums = [
                of_cell.mul(candidate).mul(admit.mul(one.sub(admit))),
                of_cell.mul(load!(job.earlier_cell)).mul(forget.mul(one.sub(forget))),
                of_cell.mul(admit).mul(one.sub(candidate.mul(candidate))),
                of_hidden.mul(shown).mul(show.mul(one.sub(show))),
            ];
            store_gates(of_sums, job.of_sums.address(row, at), width, lanes);
            of_cell.mul(forget).store_first(job.of_cell.address(row, at), lanes);
        }
    }
}

/// Whether the rows are contiguous, and each of `gates` is four times as wide as all `states`.
fn agree(states: &[View<2>], gates: &[View<2>]) -> bool {
    let [rows, width] = states[0].sizes();
    let fits = |view: &View<2>, width| view.sizes() == [rows, width] && view.is_contiguous_along(1);
    states.iter().all(|it| fits(it, width)) && gates.iter().all(|it| fits(it, 4 * width))
}

impl Kernels {
    pub fn lstm_cell(&self, mut job: Cell) {
        assert!(agree(&[job.cell.view(), job.hidden.view()], &[job.gates.view()]));
        // SAFETY: the sizes agree, and rows are contiguous.
        unsafe { (self.cell)(&mut job) }
    }

    pub fn lstm_cell_gradient(&self, mut job: CellGradient) {
        let [first, second] = job.of_hidden;
        let states = [job.earlier_cell, job.cell, first, second, job.of_cell.view()];
        assert!(agree(&states, &[job.gates, job.of_sums.view()]));
        // SAFETY: the sizes agree, and rows are contiguous.
        unsafe { (self.cell_gradient)(&mut job) }
    }
}
