//! A Program's steps as profilers and logs show them.

use cranelift_entity::SecondaryMap;
use firesteel_ir::kernel::{Expr, Fold, Kernel, Statement};
use firesteel_ir::schedule::Buffer;
use firesteel_ir::{Binary, Combine};

use crate::program::{Action, Program};
use crate::{Binding, Layout};

const WORDS_IN_A_NAME: usize = 4;

/// Is told when each step of a run begins and ends.
pub trait Watcher {
    fn begin(&mut self, step: usize);
    fn end(&mut self);
}

impl Program {
    pub fn step_name(&self, step: usize) -> String {
        match &self.steps[step].action {
            Action::Kernel { name, .. } | Action::Launch { name, .. } => format!("firesteel::{name}"),
            Action::Routine { name, .. } => name.to_string(),
            Action::Call { op, .. } => op.name.to_string(),
        }
    }

    /// The name of the last step that stores to an output, or to an input if `position` counts on past the outputs.
    pub fn last_writer(&self, position: usize) -> Option<String> {
        let buffer = self.outputs.iter().chain(&self.inputs).nth(position)?;
        self.steps.iter().rposition(|step| step.written.contains(buffer)).map(|step| self.step_name(step))
    }

    /// A line for each step: its name, its buffers, the steps that last touched those, and its place in the source.
    pub fn step_lines(&self, binding: &Binding) -> impl Iterator<Item = String> {
        let mut maker = SecondaryMap::<Buffer, Option<usize>>::new();
        self.steps.iter().enumerate().map(move |(index, step)| {
            let buffers = step.action.buffers();
            let mut after: Vec<_> = buffers.iter().filter_map(|buffer| maker[*buffer]).collect();
            after.sort_unstable();
            after.dedup();
            step.born.iter().filter(|b| !self.inputs.contains(b)).for_each(|buffer| maker[*buffer] = Some(index));
            let layouts = buffers.iter().map(|buffer| Layout::of(&self.buffers[*buffer], &binding.symbols));
            let layouts: Vec<_> = layouts.map(|layout| format!("{}{:?}", layout.dtype, layout.sizes)).collect();
            let (name, origin) = (self.step_name(index), &step.origin);
            format!("step {index}  {name} {}  after {after:?}  {}:{}", layouts.join(" "), origin.file, origin.line)
        })
    }
}

/// Such as `fused_max_exp_sum_div`: the most telling of the kernel's operations, in their order.
pub(crate) fn kernel_name(kernel: &Kernel) -> String {
    let mut words = Vec::new();
    collect_words(&kernel.body, &mut words);
    let (common, telling): (Vec<_>, Vec<_>) =
        words.into_iter().partition(|word| ["add", "sub", "mul"].contains(&&**word));
    let words: Vec<_> = telling.into_iter().chain(common).take(WORDS_IN_A_NAME).collect();
    format!("fused_{}", if words.is_empty() { "copy".into() } else { words.join("_") })
}

fn collect_words(body: &[Statement], words: &mut Vec<String>) {
    fn note(words: &mut Vec<String>, word: &dyn std::fmt::Debug) {
        let word = format!("{word:?}").trim_matches('"').to_lowercase();
        if !words.contains(&word) {
            words.push(word);
        }
    }
    for statement in body {
        match statement {
            Statement::Let(_, Expr::Unary(op, _)) => note(words, op),
            Statement::Let(_, Expr::Binary(op, ..)) if !op.is_comparison() && *op != Binary::And => note(words, op),
            Statement::Let(_, Expr::Load(address)) if address.indirect.is_some() => note(words, &"gather"),
            Statement::Store(address, _, how) if address.indirect.is_some() || *how == Combine::Add => {
                note(words, &"scatter")
            }
            Statement::Check(_) => note(words, &"check"),
            Statement::Loop(inner) => {
                collect_words(&inner.body, words);
                for fold in &inner.folds {
                    match fold {
                        Fold::Reduce { op, .. } | Fold::Position { op, .. } => note(words, op),
                        Fold::MaxAndSumExp { .. } => note(words, &"softmax"),
                    }
                }
            }
            _ => {}
        }
    }
}
