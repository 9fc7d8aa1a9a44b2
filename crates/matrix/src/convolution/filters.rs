//! The filters of a convolution, as they come from PyTorch or packed ahead.

use std::ops::Range;

use crate::kernels::Kernels;
use crate::parallel::pieces;
use crate::scratch::{LINE, Scratch};
use crate::view::View;

#[derive(Clone, Copy)]
pub enum Filters<'a> {
    /// Indexed by output, input, row and column.
    Plain(View<'a, 4>),
    /// The layout of [`firesteel_ir::PACKED_CONVOLUTION`].
    Packed { strips: View<'a, 5>, outputs: usize },
}

impl<'a> Filters<'a> {
    /// The outputs, inputs, rows and columns.
    pub fn sizes(&self) -> [usize; 4] {
        match *self {
            Filters::Plain(filters) => filters.sizes(),
            Filters::Packed { strips, outputs } => {
                let [_, rows, cols, inputs, _] = strips.sizes();
                [outputs, inputs, rows, cols]
            }
        }
    }

    pub fn of_output(&self, output: usize) -> Self {
        Filters::Plain(match *self {
            Filters::Plain(filters) => filters.narrow(0, output..output + 1),
            Filters::Packed { strips, .. } => {
                let (strip, lane) = (strips.at([output / LINE]), output % LINE);
                strip.narrow(3, lane..lane + 1).permute([3, 2, 0, 1])
            }
        })
    }

    /// The strips of some filters, indexed by strip, input, row, column and output within the strip.
    /// `outputs` starts at a strip, and any numbers may fill the last one.
    pub fn strips<'s>(
        &self,
        kernels: &Kernels,
        [outputs, inputs]: [Range<usize>; 2],
        scratch: &'s mut Scratch,
    ) -> View<'s, 5>
    where
        'a: 's,
    {
        match *self {
            Filters::Packed { strips, .. } => {
                packed_block(strips, [outputs, inputs]).permute([0, 3, 1, 2, 4])
            }
            Filters::Plain(filters) => {
                let [.., rows, cols] = filters.sizes();
                let copy =
                    scratch.view([outputs.len().div_ceil(LINE), inputs.len(), rows, cols, LINE]);
                for (strip, outputs) in pieces(outputs, LINE).enumerate() {
                    let to = copy.at([strip]).narrow(3, 0..outputs.len());
                    let from = filters.narrow(0, outputs).narrow(1, inputs.clone());
                    kernels.copy_all(from.permute([1, 2, 3, 0]), to);
                }
                copy.view()
            }
        }
    }

    /// The memory of some filters as a matrix, for a prefetcher.
    pub fn memory(&self, [outputs, inputs]: [Range<usize>; 2]) -> Option<View<'a, 2>> {
        match *self {
            Filters::Packed { strips, .. } => packed_block(strips, [outputs, inputs]).flatten(3),
            Filters::Plain(filters) => {
                let block = filters.narrow(0, outputs).narrow(1, inputs);
                block.flatten(1).or(block.permute([1, 0, 2, 3]).flatten(1))
            }
        }
    }
}

fn packed_block(strips: View<5>, [outputs, inputs]: [Range<usize>; 2]) -> View<5> {
    assert!(outputs.start.is_multiple_of(LINE));
    strips.narrow(0, outputs.start / LINE..outputs.end.div_ceil(LINE)).narrow(3, inputs)
}
