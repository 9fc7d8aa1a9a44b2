//! Symbolic integers, kept as polynomials in one canonical form so that equal sizes compare equal.
//!
//! The polynomial's variables are [`Atom`]s: symbols, and floor divisions, remainders, maxima and
//! minima that do not simplify. Inequalities are proved from the atoms' lower bounds.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

/// An integer that is known only at run time, as entry `index` of the symbol values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol {
    pub index: u32,
    /// Sizes 0 and 1 change layouts and broadcasting, so a symbol for a size stands for 2 or more.
    pub at_least_two: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Function {
    FloorDiv,
    Mod,
    Max,
    Min,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    Symbol(Symbol),
    Apply(Function, Arc<(Size, Size)>),
}

/// A sorted product of atoms, and its coefficient.
pub type Term = (SmallVec<[Atom; 2]>, i64);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Size {
    Const(i64),
    /// Sorted terms with non-zero coefficients, not all constant.
    Sum(Arc<[Term]>),
}

impl Size {
    pub const ZERO: Size = Size::Const(0);
    pub const ONE: Size = Size::Const(1);

    pub fn as_const(&self) -> Option<i64> {
        match self {
            Size::Const(value) => Some(*value),
            Size::Sum(_) => None,
        }
    }

    pub fn as_symbol(&self) -> Option<Symbol> {
        let Size::Sum(terms) = self else { return None };
        let [(atoms, 1)] = &terms[..] else { return None };
        let [Atom::Symbol(symbol)] = atoms[..] else { return None };
        Some(symbol)
    }

    /// Whether the size is the constant `value`. A symbolic size never is, and no guard is added.
    pub fn is(&self, value: i64) -> bool {
        self.as_const() == Some(value)
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Size {
        sizes.into_iter().fold(Size::ONE, |product, size| product * size)
    }

    pub fn terms(&self) -> Vec<Term> {
        match self {
            Size::Const(0) => Vec::new(),
            Size::Const(value) => vec![(SmallVec::new(), *value)],
            Size::Sum(terms) => terms.to_vec(),
        }
    }

    pub fn from_terms(terms: impl IntoIterator<Item = Term>) -> Size {
        let mut merged = BTreeMap::new();
        for (atoms, coefficient) in terms {
            let total: &mut i64 = merged.entry(atoms).or_default();
            *total = total.wrapping_add(coefficient);
        }
        let terms: Vec<Term> = merged.into_iter().filter(|term| term.1 != 0).collect();
        match &terms[..] {
            [] => Size::ZERO,
            [(atoms, value)] if atoms.is_empty() => Size::Const(*value),
            _ => Size::Sum(terms.into()),
        }
    }

    #[inline]
    pub fn eval(&self, symbols: &[i64]) -> i64 {
        match self {
            Size::Const(value) => *value,
            Size::Sum(terms) => eval_terms(terms, symbols),
        }
    }

    /// Like [`Self::eval`], for a size that cannot be trusted. `None` if the arithmetic overflows,
    /// or if a symbol is unknown or breaks its promise to be at least two.
    pub fn checked_eval(&self, symbols: &[i64]) -> Option<i64> {
        let Size::Sum(terms) = self else { return self.as_const() };
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(Symbol { index, at_least_two }) => {
                symbols.get(*index as usize).copied().filter(|&value| value >= 2 || !at_least_two)
            }
            Atom::Apply(function, pair) => {
                let dividend = pair.0.checked_eval(symbols).filter(|&value| value != i64::MIN)?;
                Some(function.eval(dividend, pair.1.checked_eval(symbols)?))
            }
        };
        terms.iter().try_fold(0i64, |sum, (atoms, coefficient)| {
            let term = atoms.iter().try_fold(*coefficient, |term, it| term.checked_mul(atom(it)?));
            sum.checked_add(term?)
        })
    }

    /// Replaces each symbol for which `replacement` gives a size.
    pub fn substitute(&self, replacement: &impl Fn(Symbol) -> Option<Size>) -> Size {
        let Size::Sum(terms) = self else { return self.clone() };
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => replacement(*symbol).unwrap_or_else(|| (*symbol).into()),
            Atom::Apply(function, pair) => {
                function.apply(&pair.0.substitute(replacement), &pair.1.substitute(replacement))
            }
        };
        let term = |(atoms, coefficient): &Term| {
            atoms.iter().map(atom).fold(Size::Const(*coefficient), Mul::mul)
        };
        terms.iter().map(term).fold(Size::ZERO, Add::add)
    }

    pub fn mentions(&self, symbol: Symbol) -> bool {
        let Size::Sum(terms) = self else { return false };
        terms.iter().flat_map(|term| &term.0).any(|atom| match atom {
            Atom::Symbol(other) => *other == symbol,
            Atom::Apply(_, pair) => pair.0.mentions(symbol) || pair.1.mentions(symbol),
        })
    }

    /// Polynomial long division: `self == quotient * divisor + rest`, where `rest` holds the terms
    /// that do not divide.
    pub fn split(&self, divisor: &Size) -> (Size, Size) {
        let leading = |size: &Size| {
            size.terms().into_iter().max_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)))
        };
        let Some(head) = leading(divisor) else { return (Size::ZERO, self.clone()) };
        let mut quotient = Size::ZERO;
        let mut rest = Size::ZERO;
        let mut todo = self.clone();
        while let Some(term) = leading(&todo) {
            if let Some(part) = divide_term(&term, &head) {
                todo = todo - &part * divisor;
                quotient = quotient + part;
            } else {
                let part = Size::from_terms([term]);
                todo = todo - &part;
                rest = rest + part;
            }
        }
        (quotient, rest)
    }

    /// The quotient, if `divisor` divides `self` whatever the symbols are.
    pub fn exact_div(&self, divisor: &Size) -> Option<Size> {
        if let (Size::Const(a), Size::Const(b)) = (self, divisor) {
            return (a.checked_rem(*b)? == 0).then(|| Size::Const(a / b));
        }
        let (quotient, rest) = self.split(divisor);
        (rest.is(0) && !divisor.is(0)).then_some(quotient)
    }

    /// Python's `//`, except that a zero divisor gives zero.
    pub fn floor_div(&self, divisor: &Size) -> Size {
        Function::FloorDiv.apply(self, divisor)
    }

    /// Python's `%`, except that a zero divisor gives zero.
    pub fn modulo(&self, divisor: &Size) -> Size {
        Function::Mod.apply(self, divisor)
    }

    pub fn maximum(&self, other: &Size) -> Size {
        Function::Max.apply(self, other)
    }

    pub fn minimum(&self, other: &Size) -> Size {
        Function::Min.apply(self, other)
    }

    /// A lower bound for all values of the symbols, if one can be proved.
    pub fn lower_bound(&self) -> Option<i64> {
        let Size::Sum(terms) = self else { return self.as_const() };
        // Write each atom as its lower bound plus a non-negative unknown. If all coefficients of
        // the unknowns are then positive, the constant term is a bound. For `a, b >= 2`, this
        // proves that `a*b - a` is positive.
        let mut shifted = Size::ZERO;
        for (atoms, coefficient) in terms.iter() {
            let mut product = Size::Const(*coefficient);
            for atom in atoms {
                product = product * (Size::from(atom.clone()) + atom.lower_bound()?);
            }
            shifted = shifted + product;
        }
        let (constant, varying): (Vec<_>, Vec<_>) =
            shifted.terms().into_iter().partition(|term| term.0.is_empty());
        varying.iter().all(|term| term.1 > 0).then(|| constant.first().map_or(0, |term| term.1))
    }

    /// Whether `self >= other` can be shown for all values of the symbols.
    pub fn surely_ge(&self, other: &Size) -> bool {
        match (self, other) {
            (Size::Const(a), Size::Const(b)) => a >= b,
            _ => (self - other).lower_bound().is_some_and(|bound| bound >= 0),
        }
    }
}

fn eval_terms(terms: &[Term], symbols: &[i64]) -> i64 {
    let atom = |atom: &Atom| match atom {
        Atom::Symbol(symbol) => symbols[symbol.index as usize],
        Atom::Apply(function, pair) => function.eval(pair.0.eval(symbols), pair.1.eval(symbols)),
    };
    let term =
        |(atoms, coefficient): &Term| atoms.iter().map(atom).fold(*coefficient, i64::wrapping_mul);
    terms.iter().map(term).fold(0, i64::wrapping_add)
}

fn divide_term(term: &Term, divisor: &Term) -> Option<Size> {
    let mut atoms = term.0.clone();
    for atom in &divisor.0 {
        atoms.remove(atoms.iter().position(|other| other == atom)?);
    }
    (term.1.checked_rem(divisor.1)? == 0).then(|| Size::from_terms([(atoms, term.1 / divisor.1)]))
}

impl Function {
    fn eval(self, a: i64, b: i64) -> i64 {
        match self {
            Function::Max => a.max(b),
            Function::Min => a.min(b),
            _ if b == 0 => 0,
            Function::FloorDiv => {
                a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0))
            }
            Function::Mod => a.wrapping_sub(Function::FloorDiv.eval(a, b).wrapping_mul(b)),
        }
    }

    pub fn apply(self, a: &Size, b: &Size) -> Size {
        if let (Size::Const(a), Size::Const(b)) = (a, b) {
            return Size::Const(self.eval(*a, *b));
        }
        let atom =
            |a: &Size, b: &Size| Size::from(Atom::Apply(self, Arc::new((a.clone(), b.clone()))));
        if matches!(self, Function::Max | Function::Min) {
            let (high, low) = match (a.surely_ge(b), b.surely_ge(a)) {
                (true, _) => (a, b),
                (_, true) => (b, a),
                _ => return atom(a.min(b), a.max(b)),
            };
            return if self == Function::Max { high } else { low }.clone();
        }
        let (quotient, rest) = a.split(b);
        let part = match (&rest, b) {
            (Size::Const(rest), Size::Const(b)) => Size::Const(self.eval(*rest, *b)),
            (Size::Const(0), _) => Size::ZERO,
            _ => atom(&rest, b),
        };
        if self == Function::FloorDiv { quotient + part } else { part }
    }
}

impl Atom {
    fn lower_bound(&self) -> Option<i64> {
        let (function, (a, b)) = match self {
            Atom::Symbol(symbol) => return symbol.at_least_two.then_some(2),
            Atom::Apply(function, pair) => (function, &**pair),
        };
        match function {
            Function::Max => a.lower_bound().max(b.lower_bound()),
            Function::Min => a.lower_bound().min(b.lower_bound()),
            _ if !b.surely_ge(&Size::ONE) => None,
            Function::Mod => Some(0),
            Function::FloorDiv => match b {
                Size::Const(b) => Some(a.lower_bound()?.div_euclid(*b)),
                Size::Sum(_) => (a.lower_bound()? >= 0).then_some(0),
            },
        }
    }
}

impl Default for Size {
    fn default() -> Self {
        Size::ZERO
    }
}

impl From<i64> for Size {
    fn from(value: i64) -> Self {
        Size::Const(value)
    }
}

impl From<Atom> for Size {
    fn from(atom: Atom) -> Self {
        Size::Sum(Arc::new([(smallvec![atom], 1)]))
    }
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

fn add(a: &Size, b: &Size) -> Size {
    match (a, b) {
        (Size::Const(a), Size::Const(b)) => Size::Const(a.wrapping_add(*b)),
        (Size::Const(0), other) | (other, Size::Const(0)) => other.clone(),
        _ => Size::from_terms(a.terms().into_iter().chain(b.terms())),
    }
}

fn sub(a: &Size, b: &Size) -> Size {
    if a == b { Size::ZERO } else { add(a, &-b) }
}

fn mul(a: &Size, b: &Size) -> Size {
    match (a, b) {
        (Size::Const(a), Size::Const(b)) => Size::Const(a.wrapping_mul(*b)),
        (Size::Const(1), other) | (other, Size::Const(1)) => other.clone(),
        _ => {
            let a = a.terms();
            let b = b.terms();
            Size::from_terms(a.iter().flat_map(|x| b.iter().map(move |y| (x, y))).map(|(x, y)| {
                let mut atoms: SmallVec<_> = x.0.iter().chain(&y.0).cloned().collect();
                atoms.sort();
                (atoms, x.1.wrapping_mul(y.1))
            }))
        }
    }
}

macro_rules! operator {
    ($trait:ident $method:ident) => {
        operator!($trait $method: Size, Size; Size, &Size; &Size, Size; &Size, &Size);
        impl $trait<i64> for Size {
            type Output = Size;
            fn $method(self, other: i64) -> Size {
                $method(&self, &Size::Const(other))
            }
        }
        impl $trait<i64> for &Size {
            type Output = Size;
            fn $method(self, other: i64) -> Size {
                $method(self, &Size::Const(other))
            }
        }
    };
    ($trait:ident $method:ident: $($left:ty, $right:ty);*) => {$(
        impl $trait<$right> for $left {
            type Output = Size;
            fn $method(self, other: $right) -> Size {
                $method(&self, &other)
            }
        }
    )*};
}

operator!(Add add);
operator!(Sub sub);
operator!(Mul mul);

impl Neg for &Size {
    type Output = Size;
    fn neg(self) -> Size {
        mul(self, &Size::Const(-1))
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Atom::Symbol(symbol) => {
                write!(f, "{}{}", if symbol.at_least_two { 's' } else { 'n' }, symbol.index)
            }
            Atom::Apply(function, pair) => {
                write!(
                    f,
                    "{}({}, {})",
                    ["div", "mod", "max", "min"][*function as usize],
                    pair.0,
                    pair.1
                )
            }
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Size::Const(value) = self {
            return write!(f, "{value}");
        }
        for (position, (atoms, coefficient)) in self.terms().iter().rev().enumerate() {
            let sign = if *coefficient < 0 { "-" } else { ["", "+"][position.min(1)] };
            let magnitude = coefficient.unsigned_abs();
            let number = (magnitude != 1 || atoms.is_empty()).then(|| magnitude.to_string());
            let factors: Vec<_> =
                number.into_iter().chain(atoms.iter().map(Atom::to_string)).collect();
            write!(f, "{sign}{}", factors.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
