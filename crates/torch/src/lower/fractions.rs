//! Python floats that are exact fractions of sizes, such as `n / 2` or `n * 2.0`. An exported model
//! has no Python to compare or round them, so that is done on the integers behind them.

use firesteel_ir::Size;

use super::symbolic::Number;

/// A numerator has a size as a factor, so this keeps it exact in a float.
const LARGEST_FACTOR: i64 = 1 << 16;

#[derive(Clone)]
pub struct Fraction {
    numerator: Size,
    /// Positive.
    denominator: i64,
}

impl Fraction {
    pub fn of(number: &Number) -> Option<Fraction> {
        match number {
            Number::Int(size) => Some(Fraction { numerator: size.clone(), denominator: 1 }),
            Number::Float(value) => (0..=LARGEST_FACTOR.ilog2()).find_map(|shift| {
                let scaled = value * f64::from(1 << shift);
                let is_whole = scaled.fract() == 0.0 && scaled.abs() < f64::from(u32::MAX);
                is_whole.then(|| Fraction {
                    numerator: (scaled as i64).into(),
                    denominator: 1 << shift,
                })
            }),
            _ => None,
        }
    }

    /// Whether the float is this fraction itself. If not, it is the nearest float, which rounds and
    /// compares alike but is no base for further arithmetic.
    fn is_exact(&self) -> bool {
        self.denominator.count_ones() == 1
    }

    /// The result of an operator of Python's that gives a float.
    pub fn arithmetic(name: &str, operands: &[Fraction]) -> Option<Fraction> {
        let [a, b] = operands else { return operands.first().filter(|_| name == "float").cloned() };
        let factor =
            |it: &Fraction| it.numerator.as_const().filter(|it| (1..=LARGEST_FACTOR).contains(it));
        let (numerator, denominator) = match name {
            _ if !a.is_exact() || !b.is_exact() => return None,
            "add" => (&a.numerator * b.denominator + &b.numerator * a.denominator, b.denominator),
            "sub" => (&a.numerator * b.denominator - &b.numerator * a.denominator, b.denominator),
            "mul" if factor(a).or(factor(b)).is_some() => {
                (&a.numerator * &b.numerator, b.denominator)
            }
            "truediv" => (&a.numerator * b.denominator, factor(b)?),
            _ => return None,
        };
        let denominator = a.denominator * denominator;
        (denominator <= LARGEST_FACTOR).then_some(Fraction { numerator, denominator })
    }

    /// The result of an operator of Python's that gives an int or a bool.
    pub fn decision(name: &str, operands: &[Fraction]) -> Option<Number> {
        let floor = |it: &Fraction| it.numerator.floor_div(&it.denominator.into());
        match (name, operands) {
            ("pow", [base, power]) if [base.denominator, power.denominator] == [1, 1] => {
                let power = power.numerator.as_const().filter(|power| (0..=2).contains(power))?;
                Some(Number::Int(Size::product((0..power).map(|_| &base.numerator))))
            }
            ("floor", [it]) => Some(Number::Int(floor(it))),
            ("int" | "trunc", [it]) if it.numerator.surely_ge(&Size::ZERO) => {
                Some(Number::Int(floor(it)))
            }
            ("ceil", [it]) => {
                let numerator = &it.numerator + (it.denominator - 1);
                Some(Number::Int(floor(&Fraction { numerator, ..*it })))
            }
            ("eq" | "ne" | "lt" | "le" | "gt" | "ge", [a, b]) => Number::integer_operation(
                name,
                &(&a.numerator * b.denominator),
                &(&b.numerator * a.denominator),
            ),
            _ => None,
        }
    }
}
