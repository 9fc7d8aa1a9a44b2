//! A loaded model: its variants, their compiled plans, its state and its threads.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use firesteel_ir::machine::Threads;
use memmap2::Mmap;

use crate::error::{Failure, catching_panics, ensure};
use crate::file::{self, Contents, Manifest, Weight};
use crate::host::{Arenas, Block, PlainHost, lock};
use crate::plan::{Operand, Plan};
use crate::pool::Pool;
use crate::variant::{Misfit, Source, Variant};
use crate::{Error, Signature, Tensor, TensorView};

const MOST_VARIANTS: usize = 64;
const MOST_THREADS: usize = 1024;
/// A variant keeps this many of its plans. It needs several only if the compiler's own choices
/// depend on sizes.
const MOST_PLANS: usize = 8;

pub struct Model {
    /// What errors call the file.
    name: String,
    pub(crate) contents: Contents,
    signature: Signature,
    pub(crate) variants: Vec<LoadedVariant>,
    /// The weights that calls overwrite, by name. `None` if there are none.
    pub(crate) state: Option<Mutex<BTreeMap<String, Block>>>,
    threads: Box<dyn Threads + Send>,
    arenas: Arenas,
}

pub(crate) struct LoadedVariant {
    pub variant: Variant,
    /// For each input of the Graph that is a constant weight, where the file has it.
    constants: Vec<Option<file::StoredWeight>>,
    plans: Mutex<Vec<Arc<Plan>>>,
}

impl Model {
    /// Maps a file, checks it and compiles it. The model has a thread for each core.
    ///
    /// The weights are read where they lie, so the file must not be overwritten in place while the
    /// model lives. [`Self::save`] never does that.
    pub fn load(path: impl AsRef<Path>) -> Result<Model, Error> {
        Self::load_with_threads(path, Pool::default_count())
    }

    /// Like [`Self::load`], with a pool of `count` threads. The calling thread is one of them.
    pub fn load_with_threads(path: impl AsRef<Path>, count: usize) -> Result<Model, Error> {
        if !(1..=MOST_THREADS).contains(&count) {
            return Err(Error::Value(format!(
                "threads must be from 1 to {MOST_THREADS}, not {count}"
            )));
        }
        Self::load_on(path, Box::new(Pool::new(count)))
    }

    /// Like [`Self::load`], with a pool that the program has already.
    pub fn load_on(
        path: impl AsRef<Path>,
        threads: Box<dyn Threads + Send>,
    ) -> Result<Model, Error> {
        let path = path.as_ref();
        Self::new(file::map(path)?, path.display().to_string(), threads)
    }

    /// Makes a model in memory, with copies of the weights.
    pub fn assemble(
        manifest: &Manifest,
        weights: &[Weight],
        threads: Box<dyn Threads + Send>,
    ) -> Result<Model, Error> {
        Self::new(file::assemble(manifest, weights)?, "the exported model".into(), threads)
    }

    fn new(bytes: Mmap, name: String, threads: Box<dyn Threads + Send>) -> Result<Model, Error> {
        let (contents, Manifest { signature, variants }) = file::read(bytes, &name)?;
        let arenas = Arenas::default();
        let mut model =
            Model { name, contents, signature, variants: Vec::new(), state: None, threads, arenas };
        let prepare = || {
            model.signature.verify()?;
            ensure((1..=MOST_VARIANTS).contains(&variants.len()), "it must have 1 to 64 graphs")?;
            let variants = variants.into_iter().map(Variant::parse).collect::<Result<_, _>>()?;
            model.adopt(variants)?;
            // The other variants are compiled by the first call that needs them.
            let first = &model.variants[0];
            model.plan(first, first.variant.graph.shapes.hints()).map(drop)
        };
        catching_panics(prepare).map_err(|failure| failure.in_file(&model.name))?;
        Ok(model)
    }

    fn adopt(&mut self, variants: Vec<Variant>) -> Result<(), Failure> {
        let Contents { bytes, weights } = &self.contents;
        let mut state = BTreeMap::new();
        for variant in &variants {
            self.verify_interface(variant)?;
            for (position, _) in &variant.graph.writes {
                if let Source::Weight(name) = &variant.sources[*position]
                    && !state.contains_key(name)
                {
                    state
                        .insert(name.clone(), Block::copy_of(&bytes[weights[name].range.clone()])?);
                }
            }
        }
        let constant = |source: &Source| match source {
            Source::Weight(name) if !state.contains_key(name) => Some(weights[name].clone()),
            _ => None,
        };
        for variant in variants {
            let constants = variant.sources.iter().map(constant).collect();
            self.variants.push(LoadedVariant { variant, constants, plans: Mutex::default() });
        }
        self.state = (!state.is_empty()).then(|| Mutex::new(state));
        Ok(())
    }

    fn verify_interface(&self, variant: &Variant) -> Result<(), Failure> {
        let Signature { inputs, outputs, .. } = &self.signature;
        for (source, &value) in variant.sources.iter().zip(&variant.graph.inputs) {
            let meta = variant.graph.meta(value);
            let exists = match source {
                Source::Weight(name) => self.contents.weights.contains_key(name),
                Source::Input(position) => inputs
                    .get(*position)
                    .is_some_and(|it| (it.dtype, it.sizes.len()) == (meta.dtype, meta.rank())),
            };
            ensure(exists, "a graph takes an input or a weight that the model lacks")?;
        }
        let is_size = |&(input, dim): &(usize, usize)| {
            inputs.get(input).is_some_and(|it| dim < it.sizes.len())
        };
        ensure(variant.symbols.iter().all(is_size), "a symbol is the size of no input")?;
        ensure(variant.graph.outputs.len() == outputs.len(), "a graph has other outputs")
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Calls the model. `inputs` and the results are in the order of the [`Signature`].
    ///
    /// Calls of a model that has state take turns. A call that fails for its inputs leaves the state
    /// as it was.
    pub fn run(&self, inputs: &[TensorView]) -> Result<Vec<Tensor>, Error> {
        self.signature.check(inputs)?;
        let sizes: Vec<_> = inputs.iter().map(|input| input.sizes).collect();
        let mut fitting =
            self.variants.iter().filter_map(|it| Some((it, it.variant.bind(&sizes).ok()?)));
        let (loaded, symbols) = fitting.next().ok_or_else(|| self.explain_misfit(&sizes))?;
        let run = || {
            let plan = self.plan(loaded, &symbols)?;
            let state = self.state.as_ref().map(lock);
            let operand = |(position, source): (usize, &Source)| {
                self.constant(loaded, position).unwrap_or_else(|| match source {
                    Source::Input(at) => Operand::new(inputs[*at].dtype, inputs[*at].bytes),
                    Source::Weight(name) => {
                        let block = &state.as_ref().expect("what is not constant is state")[name];
                        let operand =
                            Operand::new(self.contents.weights[name].dtype, block.bytes());
                        Operand { start: block.start(), ..operand }
                    }
                })
            };
            let operands: Vec<_> = loaded.variant.sources.iter().enumerate().map(operand).collect();
            // SAFETY: a Graph writes only state, which is locked. The symbols fix each input's sizes.
            unsafe { plan.run(&symbols, &operands, &self.host()) }
        };
        catching_panics(run).map_err(|failure| failure.in_file(&self.name))
    }

    /// Gives the buffers that calls overwrite, such as a key-value cache, their exported values.
    pub fn reset(&self) {
        let Contents { bytes, weights } = &self.contents;
        for (name, block) in self.state.as_ref().map(lock).iter_mut().flat_map(|it| it.iter_mut()) {
            block.bytes_mut().copy_from_slice(&bytes[weights[name].range.clone()]);
        }
    }

    /// Writes the model as it was exported, whatever its state is now. `path` is replaced
    /// atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        file::save(&self.contents.bytes, path.as_ref())
    }

    fn host(&self) -> PlainHost<'_> {
        PlainHost { threads: &*self.threads, arenas: &self.arenas }
    }

    fn constant(&self, loaded: &LoadedVariant, position: usize) -> Option<Operand> {
        let weight = loaded.constants[position].as_ref()?;
        Some(Operand::new(weight.dtype, &self.contents.bytes[weight.range.clone()]))
    }

    fn plan(&self, loaded: &LoadedVariant, symbols: &[i64]) -> Result<Arc<Plan>, Failure> {
        // The lock is held while compiling, so that threads which start together compile once.
        let mut plans = lock(&loaded.plans);
        if let Some(plan) = plans.iter().find(|plan| plan.suits(symbols)) {
            return Ok(plan.clone());
        }
        let constants: Vec<_> =
            (0..loaded.constants.len()).map(|at| self.constant(loaded, at)).collect();
        let plan = Arc::new(Plan::new(&loaded.variant.graph, symbols, &constants, &self.host())?);
        plans.truncate(MOST_PLANS - 1);
        plans.insert(0, plan.clone());
        Ok(plan)
    }

    fn explain_misfit(&self, sizes: &[&[usize]]) -> Error {
        let inputs = self.signature.inputs.iter().zip(sizes);
        let given: Vec<_> =
            inputs.map(|(input, sizes)| format!("{} of {sizes:?}", input.name)).collect();
        let need = self.variants.iter().find_map(|LoadedVariant { variant, .. }| {
            match variant.bind(sizes) {
                Err(Misfit::Condition(condition)) => {
                    Some(self.with_names(variant, &condition.to_string()))
                }
                _ => None,
            }
        });
        let need = need.map(|need| format!(": its code needs {need}")).unwrap_or_default();
        Error::Value(format!("the model was not exported for {}{need}", given.join(" and ")))
    }
}
