//! A model as `firesteel inspect` shows it.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use firesteel_ir::Op;

use crate::host::lock;
use crate::{Dim, Model, VERSION, Variant, dtype_name};

impl Model {
    /// Replaces each symbol in `text`, such as `s0`, with the name of the size that it stands for.
    pub(crate) fn with_names(&self, variant: &Variant, text: &str) -> String {
        let signature = self.signature();
        let rename = |piece: &str| {
            let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric());
            let &(input, dim) =
                variant.symbols.get(word.strip_prefix('s')?.parse::<usize>().ok()?)?;
            let name = signature.describe(signature.inputs[input].sizes[dim]);
            let name = if name.contains(['+', '-']) { format!("({name})") } else { name };
            Some(name + &piece[word.len()..])
        };
        let pieces = text.split_inclusive(|c: char| !c.is_alphanumeric());
        pieces.map(|piece| rename(piece).unwrap_or_else(|| piece.into())).collect()
    }

    /// The variant that leaves the most sizes free.
    fn most_general(&self) -> &Variant {
        let variants = self.variants.iter().rev().map(|loaded| &loaded.variant);
        variants.max_by_key(|variant| variant.symbols.len()).expect("a model has a variant")
    }

    fn describe_signature(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let signature = self.signature();
        writeln!(f, "Inputs")?;
        for input in &signature.inputs {
            let (dtype, sizes) = (dtype_name(input.dtype), signature.sizes_of(input));
            line(f, format!("{}: {dtype}{sizes}", input.name))?;
        }
        writeln!(f, "Results")?;
        let variant = self.most_general();
        for (name, &output) in signature.outputs.iter().zip(&variant.graph.outputs) {
            let meta = variant.graph.meta(output);
            let sizes = self.with_names(variant, &format!("{:?}", meta.sizes));
            line(f, format!("{name}: {}{sizes}", dtype_name(meta.dtype)))?;
        }
        if !signature.dims.is_empty() {
            writeln!(f, "Free sizes")?;
        }
        signature.dims.iter().try_for_each(|Dim { name, min, max }| match max {
            Some(max) => line(f, format!("{name}: from {min} to {max}")),
            None => line(f, format!("{name}: from {min} up")),
        })
    }

    fn describe_operators(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut counts = BTreeMap::<&str, usize>::new();
        for node in self.most_general().graph.nodes.values() {
            if let Op::Call(foreign) = &node.op {
                *counts.entry(&foreign.name).or_default() += 1;
            }
        }
        writeln!(f, "Operators")?;
        counts.iter().try_for_each(|(name, count)| line(f, format!("{name}: {count}")))
    }

    fn describe_sizes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let weights = &self.contents.weights;
        let bytes: usize = weights.values().map(|weight| weight.range.len()).sum();
        writeln!(f, "Sizes")?;
        line(
            f,
            format!(
                "file: {} bytes, in version {VERSION} of the format",
                self.contents.bytes.len()
            ),
        )?;
        line(f, format!("weights: {bytes} bytes in {} tensors", weights.len()))?;
        if let Some(state) = self.state.as_ref().map(lock) {
            let bytes: usize = state.values().map(|block| block.bytes().len()).sum();
            line(f, format!("state: {bytes} bytes in {} of those tensors", state.len()))?;
        }
        line(f, format!("graphs: {}", self.variants.len()))
    }
}

/// Writes an indented line. Names come from the file, and must not reach a terminal as commands.
fn line(f: &mut Formatter<'_>, text: String) -> fmt::Result {
    writeln!(f, "  {}", crate::error::printable(&text))
}

/// The signature, the operators and the sizes.
impl Display for Model {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.describe_signature(f)?;
        self.describe_operators(f)?;
        self.describe_sizes(f)
    }
}
