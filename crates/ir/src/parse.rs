//! Parses the text form of a Graph, one line at a time, by recursive descent. The `print` module
//! shows the syntax.

use rustc_hash::FxHashMap;

use crate::print::word;
use crate::{
    Arg, Binary, Combine, Condition, DType, Effect, Fault, Float, Foreign, Function, Graph,
    Literal, Lookup, MemoryFormat, Op, Origin, Reduce, Size, Symbol, TensorMeta, Unary, Value,
};

type Parsed<T> = Result<T, String>;

const UNARY: [Unary; 16] = {
    use Unary::*;
    [Neg, Abs, Not, Floor, Ceil, Trunc, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Erf]
};
const BINARY: [Binary; 18] = {
    use Binary::*;
    [Add, Sub, Mul, Div, Rem, Max, Min, Pow, CopySign, And, Or, Xor, Shl, Shr, Eq, Ne, Lt, Le]
};
const REDUCE: [Reduce; 6] =
    [Reduce::Sum, Reduce::Prod, Reduce::Max, Reduce::Min, Reduce::ArgMax, Reduce::ArgMin];
const FORMATS: [MemoryFormat; 4] = [
    MemoryFormat::Contiguous,
    MemoryFormat::Preserve,
    MemoryFormat::ChannelsLast,
    MemoryFormat::ChannelsLast3d,
];
const FUNCTIONS: [(&str, Function); 4] = [
    ("div", Function::FloorDiv),
    ("mod", Function::Mod),
    ("max", Function::Max),
    ("min", Function::Min),
];
/// Bounds the parser's recursion.
const MOST_NESTED: usize = 32;
/// These bound the polynomials that a layout's sizes multiply out to.
const MOST_TERMS: usize = 256;
const MOST_FACTORS: usize = 12;

/// Values may have any names, and `#` starts a comment line. The result is verified.
impl std::str::FromStr for Graph {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Graph, Fault> {
        let mut parser = Parser::default();
        for (index, line) in text.lines().enumerate() {
            parser.rest = line.trim();
            parser.line().map_err(|problem| {
                Fault(format!("line {}: {problem} at `{}`", index + 1, parser.rest))
            })?;
        }
        parser.graph.verify().map(|()| parser.graph)
    }
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a str,
    graph: Graph,
    names: FxHashMap<&'a str, Value>,
    /// How many lists are open.
    depth: usize,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, punctuation: &str) -> bool {
        self.rest.strip_prefix(punctuation).map(|rest| self.rest = rest.trim_start()).is_some()
    }

    fn expect(&mut self, punctuation: &str) -> Parsed<()> {
        if self.eat(punctuation) { Ok(()) } else { Err(format!("expected `{punctuation}`")) }
    }

    fn peek_while(&self, belongs: impl Fn(char) -> bool) -> &'a str {
        self.rest.split(|c| !belongs(c)).next().unwrap_or_default()
    }

    fn peek_word(&self) -> &'a str {
        self.peek_while(|c| c.is_alphanumeric() || c == '_')
    }

    fn word(&mut self) -> &'a str {
        let word = self.peek_word();
        self.eat(word);
        word
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        self.peek_word() == keyword && self.eat(keyword)
    }

    fn variant<T: Copy + std::fmt::Debug>(&mut self, all: &[T]) -> Parsed<T> {
        all.iter()
            .copied()
            .find(|variant| self.keyword(&word(variant)))
            .ok_or("an unknown name".into())
    }

    fn count<T: std::str::FromStr>(&mut self) -> Parsed<T> {
        self.word().parse().map_err(|_| "expected a number".into())
    }

    /// Parses comma-separated items up to `end`, or up to the end of the line if `end` is empty.
    fn list<T>(
        &mut self,
        end: &str,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        if self.depth == MOST_NESTED {
            return Err("lists that are nested too deeply".into());
        }
        self.depth += 1;
        let mut items = Vec::new();
        while !(if end.is_empty() { self.rest.is_empty() } else { self.eat(end) }) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        self.depth -= 1;
        Ok(items)
    }

    fn line(&mut self) -> Parsed<()> {
        if self.rest.is_empty() || self.eat("#") {
            return Ok(());
        } else if self.keyword("symbols") {
            for hint in
                self.list("", |parser| (parser.word(), parser.expect("=")).1.and(parser.size()))?
            {
                self.graph.shapes.symbol(hint.as_const().ok_or("expected a number")?, false);
            }
        } else if self.keyword("assume") {
            let size = self.size()?;
            let relations = [
                ("==", Condition::Zero as fn(_) -> _),
                ("!=", Condition::NonZero),
                (">=", Condition::NonNegative),
            ];
            let (_, relation) =
                relations.iter().find(|(sign, _)| self.eat(sign)).ok_or("expected a relation")?;
            self.expect("0")?;
            self.graph.shapes.decide(relation(size));
        } else if self.keyword("write") {
            let input = self.value()?;
            let () = self.expect(",")?;
            let value = self.value()?;
            let position =
                self.graph.inputs.iter().position(|other| *other == input).ok_or("not an input")?;
            self.graph.writes.push((position, value));
        } else if self.keyword("return") {
            self.graph.outputs = self.list("", Self::value)?;
        } else {
            self.node()?;
        }
        if self.rest.is_empty() { Ok(()) } else { Err("expected the end of the line".into()) }
    }

    fn node(&mut self) -> Parsed<()> {
        let results = if self.peek_while(|c| c != '"').contains('=') {
            self.list("=", Self::result)?
        } else {
            Vec::new()
        };
        let op = self.op()?;
        let () = self.expect("(")?;
        let is_input = op == Op::Input;
        let args = self.list(")", Self::arg)?;
        // Effects are chained in the order of their lines, so tokens say nothing new and may be
        // left out.
        if self.peek_word().starts_with("token") {
            self.word();
            self.expect("->")?;
            self.word();
        }
        let id = self.graph.push(
            op,
            args,
            results.iter().map(|result| result.1.clone()),
            &Origin::default(),
        );
        for ((name, _), value) in results.iter().zip(&self.graph.nodes[id].results) {
            self.names.extend(value.map(|value| (*name, value)));
            self.graph.inputs.extend(value.filter(|_| is_input));
        }
        Ok(())
    }

    fn result(&mut self) -> Parsed<(&'a str, Option<TensorMeta>)> {
        let name = self.word();
        Ok((name, if self.eat(":") { Some(self.meta()?) } else { None }))
    }

    fn op(&mut self) -> Parsed<Op> {
        let name = self.peek_while(|c| c != '(' && c != '<');
        if name.contains("::") {
            self.eat(name);
            return self.foreign(name).map(Op::Call);
        }
        if let Ok(op) =
            self.variant(&UNARY).map(Op::Unary).or_else(|_| self.variant(&BINARY).map(Op::Binary))
        {
            return Ok(op);
        }
        let op = match (self.word(), self.eat("<")) {
            ("overlay", true) => Op::Overlay(self.meta()?),
            ("full", true) => Op::Full(self.literal()?),
            ("iota", true) => Op::Iota(self.count()?),
            ("cat", true) => Op::Cat(self.count()?),
            ("gather", true) => return Ok(Op::Gather(self.list(">", Self::lookup)?.into())),
            ("reduce", true) => {
                let op = self.variant(&REDUCE)?;
                let () = self.expect(",")?;
                return Ok(Op::Reduce(op, self.list(">", Self::count)?.into()));
            }
            ("scatter", true) => {
                let combine = self.variant(&[Combine::Replace, Combine::Add])?;
                let () = self.expect(",")?;
                return Ok(Op::Scatter(self.list(">", Self::lookup)?.into(), combine));
            }
            (name, has_options) => {
                let plain = [Op::Input, Op::View, Op::Empty, Op::Select, Op::Cast, Op::Check];
                return plain
                    .into_iter()
                    .find(|op| word(op) == name && !has_options)
                    .ok_or("an unknown operation".into());
            }
        };
        self.expect(">").map(|()| op)
    }

    fn foreign(&mut self, name: &str) -> Parsed<Foreign> {
        let mut foreign = Foreign::pure(name);
        if self.eat("<") {
            self.list(">", |parser| {
                if parser.keyword("writes") {
                    foreign.writes.push(parser.count()?);
                } else if parser.keyword("fallible") {
                    foreign.may_fail = true;
                } else {
                    foreign.effect = Some(parser.variant(&[Effect::Random, Effect::Ordered])?);
                }
                Ok(())
            })?;
        }
        Ok(foreign)
    }

    fn lookup(&mut self) -> Parsed<Lookup> {
        if self.keyword("dim") {
            self.count().map(Lookup::Dim)
        } else {
            self.expect("index").and(self.count().map(Lookup::Index))
        }
    }

    fn value(&mut self) -> Parsed<Value> {
        let name = self.word();
        self.names.get(name).copied().ok_or(format!("`{name}` is not defined"))
    }

    fn arg(&mut self) -> Parsed<Arg<Value>> {
        if self.eat("[") {
            return self.list("]", Self::arg).map(Arg::List);
        }
        if self.rest.starts_with('"') {
            return self.string().map(|text| Arg::Str(text.into()));
        }
        Ok(match self.peek_word() {
            name if self.names.contains_key(name) => Arg::Tensor(self.value()?),
            "none" | "true" | "false" | "number" | "dtype" | "format" => match self.word() {
                "none" => Arg::None,
                "number" => Arg::Number(self.value()?),
                "dtype" => Arg::DType(self.variant(&DType::ALL)?),
                "format" => Arg::MemoryFormat(self.variant(&FORMATS)?),
                truth => Arg::Bool(truth == "true"),
            },
            _ => match self.literal()? {
                Literal::Int(size) => Arg::Int(size),
                Literal::Float(float) => Arg::Float(float),
            },
        })
    }

    /// Parses a quoted string, with the escapes that `Debug` prints.
    fn string(&mut self) -> Parsed<String> {
        let mut text = String::new();
        let mut chars = self.rest[1..].chars();
        loop {
            text.push(match chars.next().ok_or("expected `\"`")? {
                '"' => break,
                '\\' => unescape(&mut chars).ok_or("an unknown escape")?,
                plain => plain,
            });
        }
        self.rest = chars.as_str().trim_start();
        Ok(text)
    }

    fn literal(&mut self) -> Parsed<Literal> {
        let text = self.peek_while(|c| !",)]>".contains(c));
        match text.parse() {
            Ok(float) if text.parse::<i64>().is_err() && self.eat(text) => {
                Ok(Literal::Float(Float(float)))
            }
            _ => self.size().map(Literal::Int),
        }
    }

    fn meta(&mut self) -> Parsed<TensorMeta> {
        let dtype = self.variant(&DType::ALL)?;
        let () = self.expect("[")?;
        let sizes = self.list("]", Self::size)?;
        check_product(&sizes)?;
        let mut meta = TensorMeta::contiguous(dtype, &sizes);
        if self.eat("{") {
            meta.strides = self.list("}", Self::size)?.into();
        }
        if self.eat("@") {
            meta.offset = self.size()?;
        }
        if meta.strides.len() == meta.rank() {
            Ok(meta)
        } else {
            Err("expected a stride for each size".into())
        }
    }

    fn size(&mut self) -> Parsed<Size> {
        let mut sum = Size::ZERO;
        let mut sign = if self.eat("-") { -1 } else { 1 };
        for _ in 0..MOST_TERMS {
            let mut factors = vec![self.factor()?];
            while self.eat("*") {
                factors.push(self.factor()?);
            }
            check_product(&factors)?;
            sum = sum + Size::product(&factors) * sign;
            match [("+", 1), ("-", -1)].into_iter().find(|(text, _)| self.eat(text)) {
                Some((_, next)) => sign = next,
                None => return Ok(sum),
            }
        }
        Err("a size with too many terms".into())
    }

    fn factor(&mut self) -> Parsed<Size> {
        let name = self.word();
        if let Some((_, function)) = FUNCTIONS.iter().find(|function| function.0 == name) {
            self.expect("(")?;
            let [a, b] = &self.list(")", Self::size)?[..] else {
                return Err("expected two operands".into());
            };
            return Ok(function.apply(a, b));
        }
        let index = name.strip_prefix(['s', 'n']).and_then(|digits| digits.parse::<u32>().ok());
        match index.filter(|&index| (index as usize) < self.graph.shapes.hints().len()) {
            Some(index) => Ok(Symbol { index, at_least_two: name.starts_with('s') }.into()),
            None => name
                .parse::<u64>()
                .map(|value| Size::Const(value as i64))
                .map_err(|_| "expected a size".into()),
        }
    }
}

fn check_product(factors: &[Size]) -> Parsed<()> {
    let mut terms = 1usize;
    let mut degree = 0;
    for factor in factors {
        let Size::Sum(own) = factor else { continue };
        terms = terms.saturating_mul(own.len());
        degree += own.iter().map(|term| term.0.len()).max().unwrap_or(0);
    }
    match terms <= MOST_TERMS && degree <= MOST_FACTORS {
        true => Ok(()),
        false => Err("a product of too many symbols".into()),
    }
}

fn unescape(chars: &mut std::str::Chars<'_>) -> Option<char> {
    match chars.next()? {
        'u' => {
            let (digits, rest) = chars.as_str().strip_prefix('{')?.split_once('}')?;
            *chars = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)
        }
        letter => "nrt0\\\""
            .chars()
            .zip("\n\r\t\0\\\"".chars())
            .find(|pair| pair.0 == letter)
            .map(|pair| pair.1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"symbols s0=4, s1=3
assume -n1+s0 >= 0
v0: f32[s0, 3] = input()
v1: i64[2*s0-1] = input()
v2: f32[3, div(s0, 2)]{1, 6}@3 = view(v0)
v3: f32[3, 1] = reduce<sum, 1>(v2)
v4: f32[3, 1] = full<-inf>()
v5: bool[3, 1] = lt(v3, v4)
check(v5)
v6: f32[2*s0-1] = gather<index 0, index 0>(v0, v1)
v7: f32[s0, 3] = scatter<add, index 0, index 0>(v0, v6, v1)
v8: f32[s0, 3] = overlay<f32[3, 1]@3>(v7, v3)
v9: f32[2], _ = lib::op.name<writes 0, random, fallible>([v8, none], 1e-7, -n1, true, "a=b", dtype bf16, number v3) token0 -> token1
write v0, v8
return v9, v3
"#;

    #[test]
    fn printing_and_parsing_agree() {
        assert_eq!(SAMPLE.parse::<Graph>().unwrap().to_string(), SAMPLE);
    }

    #[test]
    fn damaged_text_never_panics() {
        let rejected = (0..SAMPLE.len())
            .filter(|&at| [&SAMPLE[..at], &SAMPLE[at + 1..]].concat().parse::<Graph>().is_err());
        assert!(rejected.count() > SAMPLE.len() / 2);
    }

    #[test]
    fn the_verifier_names_the_broken_rule() {
        let problem =
            |lines: &str| format!("x: f32[4] = input()\n{lines}").parse::<Graph>().unwrap_err().0;
        assert_eq!(
            problem("y: f32[4]@1 = view(x)"),
            "view at node1 has a window that leaves its base"
        );
        assert_eq!(problem("y: f32[2] = exp(x)"), "exp at node1 has operands of other sizes");
        assert_eq!(problem("return x"), "the graph has an output that is an input or a view");
        assert_eq!(problem("y: f32[4] = exp(z)"), "line 2: expected a size at `)`");
    }
}
