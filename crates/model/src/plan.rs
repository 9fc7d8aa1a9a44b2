//! A variant compiled for this processor, with the work on its weights already done.

use std::sync::Mutex;

use firesteel_compiler::standalone;
use firesteel_ir::{Condition, Graph, TensorMeta};
use firesteel_passes::Frozen;
use firesteel_runtime::{Halt, Layout, Program, RunInput};
use rustc_hash::FxHashSet;

use crate::error::{Failure, ensure};
use crate::host::{Block, Memory, PlainHost, lock};
use crate::verify::{self, Verifier};
use crate::{DType, Error, Tensor};

/// The most sets of sizes that are remembered as verified.
const MOST_VERIFIED: usize = 1 << 14;

/// The memory for one input of a Graph.
#[derive(Clone, Copy)]
pub struct Operand {
    pub dtype: DType,
    pub start: *mut u8,
    pub bytes: usize,
}

impl Operand {
    pub fn new(dtype: DType, bytes: &[u8]) -> Operand {
        Operand { dtype, start: bytes.as_ptr().cast_mut(), bytes: bytes.len() }
    }
}

pub struct Plan {
    program: Program,
    /// The further inputs of the Program, which were computed from constant weights.
    precomputed: Vec<Block>,
    inputs: Vec<TensorMeta>,
    outputs: Vec<TensorMeta>,
    conditions: Vec<Condition>,
    verifier: Verifier,
    verified: Mutex<FxHashSet<Vec<i64>>>,
}

impl Plan {
    /// Compiles the Graph, with `symbols` as the example values. `constants` has an item for each
    /// input, which is its memory if it never changes.
    pub fn new(
        graph: &Graph,
        symbols: &[i64],
        constants: &[Option<Operand>],
        host: &PlainHost,
    ) -> Result<Plan, Failure> {
        verify::limits(graph, symbols)?;
        let mut graph = graph.clone();
        graph.shapes.set_hints(symbols);
        let graph = standalone::decompose(&graph)?;
        let verifier = Verifier::new(&graph)?;
        verifier.verify(symbols)?;
        let metas =
            |values: &[_]| values.iter().map(|it| graph.meta(*it).clone()).collect::<Vec<_>>();
        let inputs = metas(&graph.inputs);
        let outputs = metas(&graph.outputs);
        let mut graph = standalone::simplify(graph)
            .map_err(|missing| Failure::Invalid(format!("{} has no kernel here", missing.call)))?;

        let mut conditions = Vec::new();
        let mut precomputed = Vec::new();
        let positions: Vec<_> = (0..inputs.len()).filter(|&at| constants[at].is_some()).collect();
        for (meta, constant) in inputs.iter().zip(constants) {
            constant.map_or(Ok(()), |constant| check_operand(meta, constant, symbols))?;
        }
        if let Some(Frozen { ahead, rest }) = standalone::freeze(&graph, &positions) {
            let program = standalone::build(&ahead)?;
            let starts = constants.iter().flatten().map(|constant| constant.start);
            // SAFETY: the Graph and the constants have been verified at these sizes.
            precomputed = unsafe { execute(&program, host, symbols, starts) }?;
            conditions.extend_from_slice(program.conditions());
            graph = rest;
        }
        let program = standalone::build(&graph)?;
        conditions.extend_from_slice(program.conditions());
        let verified = Mutex::default();
        Ok(Plan { program, precomputed, inputs, outputs, conditions, verifier, verified })
    }

    /// Whether the choices that were made in compiling it hold for these sizes too.
    pub fn suits(&self, symbols: &[i64]) -> bool {
        self.conditions.iter().all(|condition| condition.holds(symbols))
    }

    /// # Safety
    /// Each operand's memory is live, and is writable and used by no other thread if the Graph
    /// writes it. Operands have the dtypes and lengths that they had in every earlier run with these
    /// `symbols`.
    pub unsafe fn run(
        &self,
        symbols: &[i64],
        operands: &[Operand],
        host: &PlainHost,
    ) -> Result<Vec<Tensor>, Failure> {
        self.verify(symbols, operands)?;
        let starts = operands.iter().map(|operand| operand.start);
        let starts = starts.chain(self.precomputed.iter().map(Block::start));
        // SAFETY: the Graph and the operands have been verified at these sizes.
        let blocks = unsafe { execute(&self.program, host, symbols, starts) }?;
        let tensor = |(block, meta): (Block, &TensorMeta)| {
            let sizes = meta.sizes.iter().map(|size| size.eval(symbols) as usize).collect();
            Tensor { dtype: meta.dtype, sizes, block }
        };
        Ok(blocks.into_iter().zip(&self.outputs).map(tensor).collect())
    }

    fn verify(&self, symbols: &[i64], operands: &[Operand]) -> Result<(), Failure> {
        if lock(&self.verified).contains(symbols) {
            return Ok(());
        }
        ensure(self.suits(symbols), "its conditions contradict each other")?;
        self.verifier.verify(symbols)?;
        let mut inputs = self.inputs.iter().zip(operands);
        inputs.try_for_each(|(meta, operand)| check_operand(meta, *operand, symbols))?;
        for meta in &self.outputs {
            let meta = verify::layout(meta, symbols)?;
            let is_contiguous =
                meta.has_strides_of(&TensorMeta::contiguous(meta.dtype, &meta.sizes));
            ensure(is_contiguous || meta.numel().is(0), "a result is not contiguous")?;
        }
        let mut verified = lock(&self.verified);
        if verified.len() == MOST_VERIFIED {
            verified.clear();
        }
        verified.insert(symbols.into());
        Ok(())
    }
}

fn check_operand(meta: &TensorMeta, operand: Operand, symbols: &[i64]) -> Result<(), Failure> {
    let fits = meta.dtype == operand.dtype && Layout::of(meta, symbols).bytes() <= operand.bytes;
    ensure(fits, "an input or a weight is not what its graph takes")
}

/// # Safety
/// As for [`Program::run`], where `starts` has the address of each input.
unsafe fn execute(
    program: &Program,
    host: &PlainHost,
    symbols: &[i64],
    starts: impl Iterator<Item = *mut u8>,
) -> Result<Vec<Block>, Error> {
    let inputs = starts.map(|start| RunInput::Tensor(Memory::Borrowed(start)));
    // SAFETY: the caller's promise.
    let outputs = unsafe { program.run(host, &program.bind(symbols), inputs, None) };
    let outputs = outputs.map_err(|halt| match halt {
        Halt::Check => Error::Index,
        Halt::Host(error) | Halt::TooLate(error) => error,
    })?;
    let block = |memory| match memory {
        Memory::Owned(block) => block,
        _ => unreachable!("outputs are allocated"),
    };
    Ok(outputs.into_iter().map(block).collect())
}
