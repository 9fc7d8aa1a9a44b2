//! Writes one loop nest as a Triton function.
//!
//! A value is a 2-D tile, with a row for each grid point that the program handles and a column for
//! each loop iteration in a block. It has size 1 along any *side* (dimension) on which it does not
//! vary. A loop that fits one tile is written with no `for`, so later loops can reuse its values
//! from registers.

use std::ops::BitOr;

use cranelift_entity::SecondaryMap;
use firesteel_ir::kernel::{
    Address, Affine, Array, Axis, Expr, Fold, Kernel, Loop, Statement, Var,
};
use firesteel_ir::nest::Nest;
use firesteel_ir::walk::{loops, points, results, stored};
use firesteel_ir::{Binary, Combine, DType, Literal, Reduce, Shapes, Size};
use rustc_hash::FxHashMap;

use crate::batch::{self, Member, Template};
use crate::scalar::{binary, cast, float, integer, pointer_type, stored_as, type_name, unary};
use crate::tile::{Tile, addresses};
use crate::{ALIGNMENT, Argument, Code, Launch, fold, is_aligned};

/// What the nests of one kernel share.
pub struct Context<'a> {
    pub name: &'a str,
    pub arguments: &'a [Argument],
    pub shapes: &'a Shapes,
    /// The arrays to which several threads may store at once.
    pub contended: &'a [Array],
    pub index_type: DType,
}

/// Writes `nest`. Each scratch array that needs memory adds a buffer to `temporaries`.
pub fn launch(context: &Context<'_>, nest: Nest, temporaries: &mut Vec<Size>) -> Launch {
    // A first draft shows which scratch arrays are ever loaded from memory. The others stay in
    // registers, so a second draft omits their stores.
    let kernel = &nest.kernel;
    let draft = Writer::write(context, &nest, Vec::new(), Form::Alone);
    let is_needless =
        |array: &Array| kernel.arrays[*array].scratch.is_some() && !draft.read.contains(array);
    let needless: Vec<_> = draft.arrays.iter().copied().filter(is_needless).collect();
    let write = |form| Writer::write(context, &nest, needless.clone(), form);
    let writer = if needless.is_empty() { draft } else { write(Form::Alone) };

    let mut position = |array: Array| match &kernel.arrays[array].scratch {
        None => kernel
            .arrays
            .iter()
            .filter(|(other, info)| *other < array && info.scratch.is_none())
            .count(),
        Some(length) => {
            temporaries.push(
                points(kernel, &kernel.grid) * length * kernel.arrays[array].dtype.bytes() as i64,
            );
            context.arguments.len() + temporaries.len() - 1
        }
    };
    let arrays: Vec<_> = writer.arrays.iter().map(|&array| position(array)).collect();
    let pointers = writer.arrays.iter().zip(&arrays).map(|(&array, &position)| {
        (
            pointer_type(kernel.arrays[array].dtype),
            context.arguments.get(position).is_none_or(|it| it.is_aligned),
        )
    });
    let sizes = writer.sizes.iter().map(|size| ("i64".into(), is_aligned(size, context.shapes)));
    let code = Code {
        name: context.name.into(),
        source: writer.source(context.name, &[]),
        parameters: pointers.chain(sizes).collect(),
        warps: writer.tile.warps,
        has_races: stored(&kernel.body).iter().any(|array| context.contended.contains(array)),
    };
    let programs = writer.tile.programs();
    let Writer { arrays: parameters, sizes, .. } = writer;
    let member = sizes.is_empty().then(|| write(Form::Member).member(&code)).flatten();
    Launch { code, arrays, programs, sizes, nest, parameters, member }
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// A function that is launched.
    Alone,
    /// A function that a batch calls, with the number of the program and of the grid's points.
    Member,
}

/// The sides of the tile along which a value varies.
#[derive(Clone, Copy, Default, PartialEq)]
struct Sides {
    points: bool,
    iterations: bool,
}

const POINTS: Sides = Sides { points: true, iterations: false };
const BOTH: Sides = Sides { points: true, iterations: true };

impl BitOr for Sides {
    type Output = Sides;

    fn bitor(self, other: Sides) -> Sides {
        Sides {
            points: self.points || other.points,
            iterations: self.iterations || other.iterations,
        }
    }
}

/// A Triton expression, often just a name, and the sides along which its value varies.
#[derive(Clone, Default)]
struct Term {
    text: String,
    sides: Sides,
}

/// The counters of a loop.
#[derive(Clone)]
struct Counters {
    axes: Vec<Term>,
    block: i64,
    /// The name of the mask of lanes within the loop's bounds. `None` if all lanes are.
    mask: Option<String>,
}

/// Values that later statements can reuse. Entries that are added inside a `for` are dropped at its
/// end.
#[derive(Clone, Default)]
struct Known {
    /// Elements that were loaded or stored, by their array and the text of their offset.
    elements: FxHashMap<(Array, String), Term>,
    /// The counters of loops with no `for`, by their extents.
    counters: FxHashMap<Vec<Size>, Counters>,
}

struct Writer<'a> {
    context: &'a Context<'a>,
    nest: &'a Nest,
    kernel: &'a Kernel,
    form: Form,
    tile: Tile<'a>,
    /// Scratch arrays whose stores are left out.
    needless: Vec<Array>,
    lines: Vec<String>,
    depth: usize,
    arrays: Vec<Array>,
    read: Vec<Array>,
    sizes: Vec<Size>,
    axes: SecondaryMap<Axis, Term>,
    vars: SecondaryMap<Var, Sides>,
    has_point_mask: bool,
    /// The counters of the innermost open loop.
    open: Option<Counters>,
    loop_count: usize,
    known: Known,
    /// The arrays that were accessed since the last barrier, each with whether it was a store.
    /// Triton does not specify which thread handles which element, so even a store and a load of
    /// the same address need a barrier between them.
    unsynchronised: Vec<(Array, bool)>,
    multiplies: bool,
}

impl<'a> Writer<'a> {
    fn write(context: &'a Context<'a>, nest: &'a Nest, needless: Vec<Array>, form: Form) -> Self {
        let kernel = &nest.kernel;
        let mut writer = Writer {
            context,
            nest,
            kernel,
            form,
            tile: match form == Form::Member && has_any_length(kernel) {
                true => Tile::for_any_length(kernel, context.shapes),
                false => Tile::choose(kernel, context.shapes),
            },
            needless,
            lines: Vec::new(),
            depth: 1,
            arrays: Vec::new(),
            read: Vec::new(),
            sizes: Vec::new(),
            axes: SecondaryMap::new(),
            vars: SecondaryMap::new(),
            has_point_mask: false,
            open: None,
            loop_count: 0,
            known: Known::default(),
            unsynchronised: Vec::new(),
            multiplies: false,
        };
        writer.enter_grid();
        writer.block(&kernel.body);
        writer
    }

    /// The function's source. It takes the parameters in `first` before its own.
    fn source(&self, name: &str, first: &[&str]) -> String {
        let first = first.iter().map(|name| name.to_string());
        let arrays = self.arrays.iter().map(Array::to_string);
        let sizes = (0..self.sizes.len()).map(|position| format!("n{position}"));
        let parameters = first.chain(arrays).chain(sizes).collect::<Vec<_>>().join(", ");
        let helper = if self.multiplies { fold::MULTIPLY } else { "" };
        let body = self.lines.join("\n");
        format!("{helper}@triton.jit\ndef {name}({parameters}):\n{body}\n")
    }

    /// The function as a member of a batch. `alone` is its other form.
    fn member(&self, alone: &Code) -> Option<Member> {
        let points = points(self.kernel, &self.kernel.grid).as_const()?;
        let template = Template {
            code: Code {
                source: self.source(batch::MEMBER, &["program", "count"]),
                warps: self.tile.warps,
                ..alone.clone()
            },
            block: self.tile.points,
            has_any_length: has_any_length(self.kernel),
            is_count_aligned: points % ALIGNMENT as i64 == 0,
        };
        let is_narrow = self.context.index_type == DType::I32;
        (is_narrow && points > 0 && self.sizes.is_empty()).then_some(Member { template, points })
    }

    fn line(&mut self, text: String) {
        self.lines.push("    ".repeat(self.depth) + &text);
    }

    /// The text for `size`: a literal if it is constant, and otherwise a parameter. A 32-bit term
    /// may wrap, which is harmless because the complete index is in range.
    fn size(&mut self, size: &Size, dtype: DType) -> String {
        if let Some(value) = size.as_const() {
            return if dtype == DType::I32 {
                (value as i32).to_string()
            } else {
                value.to_string()
            };
        }
        format!("tl.cast(n{}, {})", intern(&mut self.sizes, size), type_name(dtype))
    }

    fn is_flat(&self) -> bool {
        loops(&self.kernel.body).next().is_none()
    }

    fn shape(&self, sides: Sides) -> String {
        let points = if sides.points { self.tile.points } else { 1 };
        let iterations =
            self.open.as_ref().filter(|_| sides.iterations).map_or(1, |open| open.block);
        if self.is_flat() { format!("[{points}]") } else { format!("[{points}, {iterations}]") }
    }

    /// Writes `p`, the flat indices of this program's grid points, with their mask and the counter
    /// of each grid axis.
    fn enter_grid(&mut self) {
        let kernel = self.kernel;
        let block = self.tile.points;
        let index_type = self.context.index_type;
        let program = if self.form == Form::Member { "program" } else { "tl.program_id(0)" };
        let first = cast(program, DType::I32, index_type);
        let lanes = format!("tl.arange(0, {block})");
        self.line(format!(
            "p = {first} * {block} + {lanes}{}",
            if self.is_flat() { "" } else { "[:, None]" }
        ));
        let count = points(kernel, &kernel.grid);
        self.has_point_mask = count.exact_div(&block.into()).is_none();
        if self.form == Form::Member && has_any_length(kernel) {
            self.has_point_mask = true;
            self.line("p_ok = p < count".into());
        } else if self.has_point_mask {
            let count = self.size(&count, index_type);
            self.line(format!("p_ok = p < {count}"));
        }
        for (&axis, counter) in kernel.grid.iter().zip(self.unflatten("p", &kernel.grid, POINTS)) {
            self.axes[axis] = counter;
        }
    }

    /// Splits the row-major index `flat` into a counter for each of `axes`.
    fn unflatten(&mut self, flat: &str, axes: &[Axis], sides: Sides) -> Vec<Term> {
        let kernel = self.kernel;
        let index_type = self.context.index_type;
        let mut counter = |(position, axis): (usize, &Axis)| {
            let mut text = flat.to_string();
            let inner = points(kernel, &axes[position + 1..]);
            if inner.as_const().is_none_or(|inner| inner > 1) {
                text = format!("{text} // {}", self.size(&inner, index_type));
            }
            if position > 0 && !kernel.axes[*axis].is(0) {
                text = format!("{text} % {}", self.size(&kernel.axes[*axis], index_type));
            }
            if text != flat {
                self.line(format!("{flat}_{position} = {text}"));
                text = format!("{flat}_{position}");
            }
            Term { text, sides }
        };
        axes.iter().enumerate().map(&mut counter).collect()
    }

    fn block(&mut self, body: &[Statement]) {
        for statement in body {
            match statement {
                Statement::Let(var, expr) => {
                    let Term { text, sides } = self.expression(*var, expr);
                    self.vars[*var] = sides;
                    self.line(format!("{var} = {text}"));
                }
                Statement::Store(address, var, how) => self.store(address, *var, *how),
                Statement::Check(var) => {
                    let masked_off = self
                        .mask(self.vars[*var])
                        .map_or(String::new(), |it| format!(" | (({it}) == 0)"));
                    self.line(format!("tl.device_assert({var}{masked_off}, \"index out of bounds, or invalid value\")"));
                }
                Statement::Loop(inner) => self.write_loop(inner),
            }
        }
    }

    fn expression(&mut self, result: Var, expr: &Expr) -> Term {
        let dtypes = &self.kernel.vars;
        let dtype = self.kernel.vars[result];
        let (text, operands) = match *expr {
            Expr::Literal(Literal::Float(value)) => (float(value.0, dtype), vec![]),
            Expr::Literal(Literal::Int(Size::Const(value))) => (integer(value, dtype), vec![]),
            Expr::Literal(Literal::Int(ref size)) => {
                (cast(&self.size(size, DType::I64), DType::I64, dtype), vec![])
            }
            Expr::Index(ref index) => {
                match index.base.as_const().filter(|_| index.steps.is_empty()) {
                    Some(value) => (integer(value, dtype), vec![]),
                    None => return self.affine(index, DType::I64),
                }
            }
            Expr::Load(ref address) => {
                let element = self.load(address, None);
                let name = Term { text: result.to_string(), sides: element.sides };
                self.remember(address, name);
                return element;
            }
            Expr::LoadIf(condition, ref address) => return self.load(address, Some(condition)),
            Expr::Unary(op, x) => (unary(op, &x.to_string(), dtype), vec![x]),
            Expr::Binary(op, a, b) => {
                (binary(op, &a.to_string(), &b.to_string(), dtypes[a]), vec![a, b])
            }
            Expr::Select(condition, a, b) => {
                (format!("tl.where({condition}, {a}, {b})"), vec![condition, a, b])
            }
            Expr::Cast(x) => (cast(&x.to_string(), dtypes[x], dtype), vec![x]),
        };
        Term {
            text,
            sides: operands.into_iter().fold(Sides::default(), |sides, var| sides | self.vars[var]),
        }
    }

    fn affine(&mut self, index: &Affine, dtype: DType) -> Term {
        let mut terms = Vec::new();
        let mut sides = Sides::default();
        for (axis, step) in &index.steps {
            let counter = cast(&self.axes[*axis].text, self.context.index_type, dtype);
            terms.push(if step.is(1) {
                counter
            } else {
                format!("{counter} * {}", self.size(step, dtype))
            });
            sides = sides | self.axes[*axis].sides;
        }
        if terms.is_empty() || !index.base.is(0) {
            terms.push(self.size(&index.base, dtype));
        }
        Term { text: terms.join(" + "), sides }
    }

    fn offset(&mut self, address: &Address) -> Term {
        let index_type = self.context.index_type;
        let mut offset = self.affine(&address.index, index_type);
        if let Some(length) = &self.kernel.arrays[address.array].scratch {
            let row = self.size(length, index_type);
            offset =
                Term { text: format!("p * {row} + {}", offset.text), sides: offset.sides | POINTS };
        }
        match address.indirect {
            Some(var) => Term {
                text: format!("{} + {var}", offset.text),
                sides: offset.sides | self.vars[var],
            },
            None => offset,
        }
    }

    /// The tile of pointers for `address`, broadcast to at least `sides`.
    fn pointers(&mut self, address: &Address, sides: Sides) -> Term {
        intern(&mut self.arrays, &address.array);
        let offset = self.offset(address);
        let text = format!("{} + ({})", address.array, offset.text);
        let sides = sides | offset.sides;
        Term { text: self.broadcast(Term { text, sides: offset.sides }, sides), sides }
    }

    fn broadcast(&self, term: Term, sides: Sides) -> String {
        if term.sides == sides {
            term.text
        } else {
            format!("tl.broadcast_to({}, {})", term.text, self.shape(sides))
        }
    }

    /// The mask of in-bounds lanes for a tile with these sides. `None` if all lanes are in bounds.
    fn mask(&self, sides: Sides) -> Option<String> {
        let points = (sides.points && self.has_point_mask).then_some("p_ok");
        let iterations =
            self.open.as_ref().filter(|_| sides.iterations).and_then(|open| open.mask.as_deref());
        points.into_iter().chain(iterations).map(String::from).reduce(|a, b| format!("{a} & {b}"))
    }

    fn load(&mut self, address: &Address, condition: Option<Var>) -> Term {
        let key = (address.array, self.offset(address).text);
        if let Some(element) = self.known.elements.get(&key).filter(|_| condition.is_none()) {
            return element.clone();
        }
        self.synchronise(&[(address.array, false)]);
        self.unsynchronised.push((address.array, false));
        intern(&mut self.read, &address.array);
        let Term { text, sides } =
            self.pointers(address, condition.map_or(Sides::default(), |var| self.vars[var]));
        let options = match (self.mask(sides), condition) {
            (None, None) => String::new(),
            (Some(mask), None) => format!(", {mask}"),
            (None, Some(condition)) => format!(", {condition}, 0"),
            (Some(mask), Some(condition)) => format!(", {mask} & {condition}, 0"),
        };
        let dtype = self.kernel.arrays[address.array].dtype;
        Term { text: cast(&format!("tl.load({text}{options})"), stored_as(dtype), dtype), sides }
    }

    fn remember(&mut self, address: &Address, element: Term) {
        let key = (address.array, self.offset(address).text);
        self.known.elements.entry(key).or_insert(element);
    }

    fn store(&mut self, address: &Address, var: Var, how: Combine) {
        let array = address.array;
        let dtype = self.kernel.arrays[address.array].dtype;
        let is_contended = self.context.contended.contains(&array);
        let mut value = Term { text: var.to_string(), sides: self.vars[var] };
        if how == Combine::Add && !is_contended {
            let before = self.load(address, None);
            let name = format!("{var}_{}", self.lines.len());
            self.line(format!("{name} = {}", before.text));
            self.line(format!("{name} = {}", binary(Binary::Add, &name, &value.text, dtype)));
            value = Term { text: name, sides: value.sides | before.sides };
        }
        if !self.needless.contains(&array) {
            self.synchronise(&[(array, true)]);
            self.unsynchronised.push((array, true));
            let is_blocked = self.open.as_ref().is_some_and(|open| open.block > 1);
            let Term { text, sides } =
                self.pointers(address, if is_blocked { BOTH } else { POINTS });
            let mask = self.mask(sides).map_or(String::new(), |mask| format!(", {mask}"));
            self.line(match how == Combine::Add && is_contended {
                true => format!("tl.atomic_add({text}, {var}{mask}, sem=\"relaxed\")"),
                false => format!(
                    "tl.store({text}, {}{mask})",
                    cast(&value.text, dtype, stored_as(dtype))
                ),
            });
        }
        self.known.elements.retain(|key, _| key.0 != array);
        if !is_contended {
            self.remember(address, value);
        }
    }

    /// Writes a barrier if any of `uses` conflicts with an access since the last barrier.
    fn synchronise(&mut self, uses: &[(Array, bool)]) {
        let conflicts = |&(array, stores): &(Array, bool)| {
            self.unsynchronised.iter().any(|it| it.0 == array && (it.1 || stores))
        };
        if uses.iter().any(conflicts) {
            self.line("tl.debug_barrier()".into());
            self.unsynchronised.clear();
        }
    }

    fn write_loop(&mut self, inner: &Loop) {
        let count = points(self.kernel, &inner.axes);
        let block = self.tile.iterations(inner);
        let repeats = count.as_const().is_none_or(|count| !(1..=block).contains(&count));
        let targets = stored(&inner.body);
        let uses: Vec<_> = addresses(&inner.body)
            .iter()
            .map(|it| (it.array, targets.contains(&it.array)))
            .collect();
        if repeats {
            self.synchronise(&uses);
            self.known.elements.retain(|key, _| !targets.contains(&key.0));
        }
        let start = self.lines.len();
        let known = self.known.clone();
        let unsynchronised = self.unsynchronised.clone();
        let counters = self.enter_loop(inner, block, repeats);
        inner
            .axes
            .iter()
            .zip(&counters.axes)
            .for_each(|(&axis, counter)| self.axes[axis] = counter.clone());
        let outer = self.open.replace(counters);
        self.block(&inner.body);

        let folds: Vec<_> = inner.folds.iter().map(|fold| self.fold(fold, repeats)).collect();
        folds.iter().flat_map(|fold| &fold.inside).for_each(|line| self.line(line.clone()));
        if repeats {
            if inner.ordered {
                self.synchronise(&uses);
            }
            self.depth -= 1;
            self.known = known;
            self.unsynchronised.extend(unsynchronised);
        }
        let indent = "    ".repeat(self.depth);
        self.lines.splice(
            start..start,
            folds.iter().flat_map(|fold| &fold.before).map(|line| format!("{indent}{line}")),
        );
        folds.iter().flat_map(|fold| &fold.after).for_each(|line| self.line(line.clone()));
        inner.folds.iter().flat_map(results).for_each(|var| self.vars[var] = POINTS);
        self.open = outer;
    }

    fn enter_loop(&mut self, inner: &Loop, block: i64, repeats: bool) -> Counters {
        let kernel = self.kernel;
        let index_type = self.context.index_type;
        let extents: Vec<_> = inner.axes.iter().map(|&axis| kernel.axes[axis].clone()).collect();
        let ragged = inner
            .axes
            .iter()
            .enumerate()
            .find_map(|(at, &axis)| Some((at, self.nest.ragged[axis].as_ref()?)));
        let is_shared = !repeats && ragged.is_none();
        if let Some(counters) = self.known.counters.get(&extents).filter(|_| is_shared) {
            return counters.clone();
        }
        let name = format!("r{}", self.loop_count);
        let count = Size::product(&extents);
        self.loop_count += 1;
        let mut lanes = cast(&format!("tl.arange(0, {block})[None, :]"), DType::I32, index_type);
        let end = self.size(&count, index_type);
        if repeats {
            // Give the limit a type, because Triton would treat a large bare constant as unsigned.
            let limit = count
                .as_const()
                .filter(|_| index_type == DType::I64)
                .map(|count| integer(count, index_type));
            self.line(format!(
                "for {name}_first in range(0, {}, {block}):",
                limit.as_ref().unwrap_or(&end)
            ));
            self.depth += 1;
            lanes = format!("{lanes} + {name}_first");
        }
        // The last part of a split loop ends early, so the mask differs from point to point.
        let sides = Sides { points: ragged.is_some(), iterations: block > 1 || ragged.is_some() };
        if ragged.is_some() {
            lanes = format!("tl.broadcast_to({lanes}, [{}, {block}])", self.tile.points);
        }
        self.line(format!("{name} = {lanes}"));
        let axes = self.unflatten(&name, &inner.axes, sides);
        let mut bounds = Vec::from_iter(
            count.exact_div(&block.into()).is_none().then(|| format!("({name} < {end})")),
        );
        if let Some((at, ragged)) = ragged {
            let [length, total] =
                [&extents[at], &ragged.total].map(|size| self.size(size, index_type));
            bounds.push(format!(
                "({} * {length} + {} < {total})",
                self.axes[ragged.parts].text, axes[at].text
            ));
        }
        let mask = (!bounds.is_empty()).then(|| format!("{name}_ok"));
        mask.iter().for_each(|mask| self.line(format!("{mask} = {}", bounds.join(" & "))));
        let counters = Counters { axes, block, mask };
        if is_shared {
            self.known.counters.insert(extents, counters.clone());
        }
        counters
    }

    fn fold(&mut self, fold: &Fold, repeats: bool) -> fold::Lines {
        self.multiplies |= matches!(fold, Fold::Reduce { op: Reduce::Prod, .. });
        let shape = self.shape(BOTH);
        let mask = self.open.as_ref().and_then(|open| open.mask.as_deref());
        let site = fold::FoldLoop { kernel: self.kernel, shape: &shape, mask, repeats };
        site.lines(fold, |var| {
            self.broadcast(Term { text: var.to_string(), sides: self.vars[var] }, BOTH)
        })
    }
}

/// Whether the kernel's source can leave out the number of its points.
fn has_any_length(kernel: &Kernel) -> bool {
    kernel.grid.len() == 1 && loops(&kernel.body).next().is_none()
}

/// The position of `item` in `list`, to which it is added if it is new.
fn intern<T: Clone + PartialEq>(list: &mut Vec<T>, item: &T) -> usize {
    list.iter().position(|other| other == item).unwrap_or_else(|| {
        list.push(item.clone());
        list.len() - 1
    })
}
