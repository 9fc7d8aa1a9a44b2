//! A variant: the Graph of a model for some of its sizes.
//!
//! A model's Python may branch on sizes, and PyTorch treats a size of 1 apart. So a file has a few
//! Graphs, and each call takes the first whose conditions hold.

use std::fmt;

use firesteel_ir::{Condition, Graph};
use serde::{Deserialize, Serialize};

use crate::error::{Failure, catching_panics, ensure};
use crate::{Error, verify};

const MOST_SYMBOLS: usize = 32;
const MOST_LINES: usize = 200_000;

/// A variant as the file has it.
#[derive(Serialize, Deserialize)]
pub struct StoredVariant {
    /// In the text form of a [`Graph`].
    pub graph: String,
    /// Where each input of the Graph comes from.
    pub sources: Vec<Source>,
    /// For each symbol, the input of the signature and the dimension whose size it is.
    pub symbols: Vec<(usize, usize)>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// A position among the inputs of the signature.
    Input(usize),
    Weight(String),
}

pub struct Variant {
    pub(crate) graph: Graph,
    pub(crate) sources: Vec<Source>,
    pub(crate) symbols: Vec<(usize, usize)>,
    conditions: Vec<Condition>,
}

/// Why a variant does not serve some sizes.
pub enum Misfit<'a> {
    /// This dimension of this input is not what the Graph takes.
    Size(usize, usize),
    Condition(&'a Condition),
}

impl fmt::Display for Misfit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Misfit::Size(input, dim) => write!(f, "size {dim} of input {input}"),
            Misfit::Condition(condition) => write!(f, "{condition}"),
        }
    }
}

impl Variant {
    pub fn new(stored: StoredVariant) -> Result<Variant, Error> {
        catching_panics(|| Self::parse(stored)).map_err(|failure| failure.in_file("the graph"))
    }

    pub(crate) fn parse(stored: StoredVariant) -> Result<Variant, Failure> {
        let StoredVariant { graph, sources, symbols } = stored;
        ensure(symbols.len() <= MOST_SYMBOLS, "it has over 32 free sizes")?;
        ensure(graph.lines().count() <= MOST_LINES, "a graph has over 200,000 lines")?;
        let graph: Graph = graph.parse()?;
        ensure(symbols.len() == graph.shapes.hints().len(), "a symbol has no source")?;
        ensure(sources.len() == graph.inputs.len(), "an input of a graph has no source")?;
        let is_state = |write: &(usize, _)| matches!(sources[write.0], Source::Weight(_));
        ensure(graph.writes.iter().all(is_state), "it overwrites an input")?;
        verify::limits(&graph, graph.shapes.hints())?;
        let conditions = graph.shapes.conditions();
        Ok(Variant { graph, sources, symbols, conditions })
    }

    /// The values of the symbols, given the sizes of each input of the signature.
    pub fn bind(&self, sizes: &[&[usize]]) -> Result<Vec<i64>, Misfit<'_>> {
        let size = |input: usize, dim: usize| i64::try_from(*sizes.get(input)?.get(dim)?).ok();
        let symbol = |&(input, dim): &(usize, usize)| {
            size(input, dim).filter(|size| *size >= 2).ok_or(Misfit::Size(input, dim))
        };
        let symbols = self.symbols.iter().map(symbol).collect::<Result<Vec<_>, _>>()?;
        for (source, &value) in self.sources.iter().zip(&self.graph.inputs) {
            let Source::Input(input) = *source else { continue };
            let mut wanted = self.graph.meta(value).sizes.iter().enumerate();
            if let Some((dim, _)) =
                wanted.find(|(dim, it)| size(input, *dim) != Some(it.eval(&symbols)))
            {
                return Err(Misfit::Size(input, dim));
            }
        }
        let broken = self.conditions.iter().find(|condition| !condition.holds(&symbols));
        broken.map_or(Ok(symbols), |condition| Err(Misfit::Condition(condition)))
    }
}
