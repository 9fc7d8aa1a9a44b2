//! Decodes CPython's bytecode. What all versions share is here, and each version's opcodes are in a file of their own.

mod v311;

use std::sync::{Arc, LazyLock, Mutex};

use pyo3::exceptions::PyNotImplementedError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;
use rustc_hash::FxHashMap;

use crate::code::Instruction::{self, *};
use crate::code::{Code, Handler, Located, Parameters};
use crate::object::{Obj, chars, dict_item, id, items, none, text};
use crate::prelude;

/// Appends the instructions for one opcode.
type Decoder = for<'py> fn(&mut Builder<'py>, &Opcode) -> PyResult<()>;

fn decoder(py: Python<'_>) -> Option<Decoder> {
    match (py.version_info().major, py.version_info().minor) {
        (3, 11) => Some(v311::decode),
        _ => None,
    }
}

pub fn is_supported(py: Python<'_>) -> bool {
    decoder(py).is_some()
}

static DECODED: LazyLock<Mutex<FxHashMap<usize, Arc<Code>>>> = LazyLock::new(Mutex::default);

fn decoded() -> std::sync::MutexGuard<'static, FxHashMap<usize, Arc<Code>>> {
    DECODED.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub fn forget() {
    let all = std::mem::take(&mut *decoded());
    drop(all);
}

/// Decodes `object`, the code of `function`, or finds it done.
pub fn decode<'py>(object: &Obj<'py>, function: &Obj<'py>) -> PyResult<Arc<Code>> {
    if let Some(code) = decoded().get(&id(object)) {
        return Ok(code.clone());
    }
    let code = Arc::new(translate(object, &function.getattr(intern!(object.py(), "__globals__"))?)?);
    Ok(decoded().entry(id(object)).or_insert(code).clone())
}

/// The code of the frame under every compiled call.
pub fn start(py: Python<'_>) -> Arc<Code> {
    static START: PyOnceLock<Arc<Code>> = PyOnceLock::new();
    let make = || Code {
        object: py.None(),
        instructions: [Start, Return].map(|instruction| Located { instruction, line: 0, handler: None }).into(),
        constants: Vec::new(),
        locals: Vec::new(),
        free: 0,
        parameters: Parameters::default(),
        refusal: None,
        in_prelude: true,
        file: "".into(),
        module: String::new(),
        qualified_name: String::new(),
    };
    START.get_or_init(py, || Arc::new(make())).clone()
}

const STAR: u32 = 0x4;
const DOUBLE_STAR: u32 = 0x8;
const ASYNCHRONOUS: u32 = 0x80 | 0x100 | 0x200;

fn translate<'py>(object: &Obj<'py>, globals: &Obj<'py>) -> PyResult<Code> {
    let py = object.py();
    let count = |name: &str| object.getattr(name)?.extract::<usize>();
    let flags = count("co_flags")? as u32;
    let mut locals = items(&object.getattr("co_varnames")?).to_vec();
    for cell in items(&object.getattr("co_cellvars")?) {
        if !locals.iter().any(|name| chars(name) == chars(cell)) {
            locals.push(cell.clone());
        }
    }
    let free = object.getattr("co_freevars")?;
    locals.extend_from_slice(items(&free));

    let mut builder = Builder {
        py,
        instructions: Vec::new(),
        constants: items(&object.getattr("co_consts")?).to_vec(),
        names: items(&object.getattr("co_names")?).to_vec(),
        keywords: None,
        unresolved: Vec::new(),
    };
    let refusal = match flags & ASYNCHRONOUS {
        0 => builder.fill(object).err().map(|error| error.value(py).to_string()),
        _ => Some("it is asynchronous".into()),
    };
    Ok(Code {
        object: object.clone().unbind(),
        instructions: builder.instructions,
        constants: builder.constants.into_iter().map(Bound::unbind).collect(),
        locals: locals.into_iter().map(Bound::unbind).collect(),
        free: items(&free).len(),
        parameters: Parameters {
            positional_only: count("co_posonlyargcount")?,
            positional: count("co_argcount")?,
            keyword_only: count("co_kwonlyargcount")?,
            star: flags & STAR != 0,
            double_star: flags & DOUBLE_STAR != 0,
        },
        refusal,
        in_prelude: globals.is(prelude::globals(py)),
        file: chars(&object.getattr("co_filename")?).into(),
        module: dict_item(globals, &text(py, "__name__")).map(|name| chars(&name).into()).unwrap_or_default(),
        qualified_name: chars(&object.getattr("co_qualname")?).into(),
    })
}

/// One of CPython's instructions. Offsets count units of two bytes.
struct Opcode {
    name: &'static str,
    argument: u32,
    /// Where it begins, with any `EXTENDED_ARG`.
    offset: u32,
    /// Where the next begins, after any caches.
    next: u32,
    /// The name and argument of the next.
    following: (&'static str, u32),
}

fn opcodes(py: Python<'_>, bytes: &[u8]) -> PyResult<Vec<Opcode>> {
    static NAMES: PyOnceLock<Vec<String>> = PyOnceLock::new();
    let names = NAMES.get_or_try_init(py, || py.import("opcode")?.getattr("opname")?.extract())?;
    let mut all: Vec<Opcode> = Vec::new();
    let (mut argument, mut offset) = (0u32, 0);
    for (next, unit) in (1..).zip(bytes.chunks_exact(2)) {
        argument = argument << 8 | u32::from(unit[1]);
        match (names[usize::from(unit[0])].as_str(), all.last_mut()) {
            ("EXTENDED_ARG", _) => continue,
            ("CACHE", Some(last)) => last.next = next,
            (name, last) => {
                if let Some(last) = last {
                    last.following = (name, argument);
                }
                all.push(Opcode { name, argument, offset, next, following: ("", 0) });
            }
        }
        (argument, offset) = (0, next);
    }
    Ok(all)
}

/// The ranges of offsets that have a handler, whose target is an offset too.
fn exception_table(bytes: &[u8]) -> Vec<(std::ops::Range<u32>, Handler)> {
    let (mut numbers, mut number) = (Vec::new(), 0);
    for byte in bytes {
        number = number << 6 | u32::from(byte & 63);
        if byte & 64 == 0 {
            numbers.push(std::mem::take(&mut number));
        }
    }
    let entry = |n: &[u32]| (n[0]..n[0] + n[1], Handler { target: n[2], depth: n[3] >> 1, offset: n[3] & 1 != 0 });
    numbers.chunks_exact(4).map(entry).collect()
}

fn refuse<T>(reason: String) -> PyResult<T> {
    Err(PyNotImplementedError::new_err(reason))
}

struct Builder<'py> {
    py: Python<'py>,
    instructions: Vec<Located>,
    /// Begins as `co_consts`.
    constants: Vec<Obj<'py>>,
    names: Vec<Obj<'py>>,
    /// The constant that holds the keywords of the next call.
    keywords: Option<u32>,
    /// The jumps whose targets are still offsets in the bytecode.
    unresolved: Vec<usize>,
}

impl<'py> Builder<'py> {
    fn fill(&mut self, object: &Obj<'py>) -> PyResult<()> {
        let Some(decoder) = decoder(self.py) else { return refuse("this version of Python is unknown".into()) };
        let (bytecode, table) = (object.getattr("co_code")?, object.getattr("co_exceptiontable")?);
        let bytecode = bytecode.cast::<PyBytes>()?.as_bytes();
        let handlers = exception_table(table.cast::<PyBytes>()?.as_bytes());
        let mut lines = vec![object.getattr("co_firstlineno")?.extract()?; bytecode.len() / 2];
        for range in object.call_method0("co_lines")?.try_iter()? {
            if let (start, end, Some(line)) = range?.extract::<(usize, usize, Option<u32>)>()? {
                lines[start / 2..end / 2].fill(line);
            }
        }
        let mut places = vec![0; lines.len() + 1];
        for opcode in opcodes(self.py, bytecode)? {
            let first = self.instructions.len();
            places[opcode.offset as usize..].fill(first as u32);
            decoder(self, &opcode)?;
            let handler = handlers.iter().find(|(range, _)| range.contains(&opcode.offset)).map(|entry| entry.1);
            for located in &mut self.instructions[first..] {
                (located.line, located.handler) = (lines[opcode.offset as usize], handler);
            }
        }
        for &at in &self.unresolved {
            if let Jump(target) | JumpIf(_, target) | JumpIfIs { target, .. } = &mut self.instructions[at].instruction {
                *target = places[*target as usize];
            }
        }
        for handler in self.instructions.iter_mut().filter_map(|located| located.handler.as_mut()) {
            handler.target = places[handler.target as usize];
        }
        Ok(())
    }

    fn emit(&mut self, instructions: &[Instruction]) {
        self.instructions.extend(instructions.iter().map(|&instruction| Located {
            instruction,
            line: 0,
            handler: None,
        }));
    }

    /// Emits a jump whose target is an offset in the bytecode.
    fn jump(&mut self, instruction: Instruction) {
        self.unresolved.push(self.instructions.len());
        self.emit(&[instruction]);
    }

    /// The index that the instruction `distance` places ahead will have.
    fn ahead(&self, distance: u32) -> u32 {
        self.instructions.len() as u32 + distance
    }

    fn constant(&mut self, value: Obj<'py>) -> u32 {
        let found = self.constants.iter().position(|constant| constant.is(&value));
        found.unwrap_or_else(|| {
            self.constants.push(value);
            self.constants.len() - 1
        }) as u32
    }

    fn push(&mut self, value: Obj<'py>) {
        let constant = self.constant(value);
        self.emit(&[Constant(constant)]);
    }

    fn push_name(&mut self, index: u32) {
        self.push(self.names[index as usize].clone());
    }

    /// Pushes what the prelude knows by this dotted name.
    fn push_known(&mut self, path: &str) {
        self.push(prelude::get(self.py, path));
    }

    fn apply(&mut self, path: &str, count: u32) {
        let callee = self.constant(prelude::get(self.py, path));
        self.emit(&[Apply { callee, count }]);
    }

    /// Applies a function for its effect alone.
    fn perform(&mut self, path: &str, count: u32) {
        self.apply(path, count);
        self.emit(&[Pop]);
    }

    fn branch(&mut self, when: bool, offset: u32) {
        self.apply("operator.truth", 1);
        self.jump(JumpIf(when, offset));
    }

    /// Pops a value, and jumps if it is, or is not, `constant`.
    fn branch_on_identity(&mut self, constant: Obj<'py>, is: bool, offset: u32) {
        let constant = self.constant(constant);
        self.emit(&[JumpIfIs { constant, is: !is, target: self.ahead(3) }, Pop]);
        self.jump(Jump(offset));
        self.emit(&[Pop]);
    }

    fn branch_on_none(&mut self, is: bool, offset: u32) {
        self.branch_on_identity(none(self.py), is, offset);
    }

    /// Pushes the next item of the iterator on top, or pops the iterator and jumps.
    fn advance(&mut self, offset: u32) {
        let done = self.constant(prelude::get(self.py, "DONE"));
        self.emit(&[Copy(1), Constant(done)]);
        self.apply("next", 2);
        self.emit(&[JumpIfIs { constant: done, is: false, target: self.ahead(4) }, Pop, Pop]);
        self.jump(Jump(offset));
    }

    /// Replaces a tuple that is known to have `count` items by them, the first on top.
    fn spread(&mut self, count: u32) {
        self.emit(&[Unpack { count, done: self.ahead(1) }]);
    }

    fn unpack(&mut self, count: u32) {
        self.emit(&[Unpack { count, done: self.ahead(4) }]);
        self.push(crate::object::int(self.py, count.into()));
        self.apply("unpack", 2);
        self.spread(count);
    }

    /// Calls a method of the container at `depth`, as counted after its `count` arguments have been popped.
    fn add_to(&mut self, depth: u32, path: &str, count: u32) {
        self.emit(&[Copy(depth + count)]);
        self.emit(&(2..=count + 1).rev().map(Swap).collect::<Vec<_>>());
        self.perform(path, count + 1);
    }

    fn load_global(&mut self, index: u32, opcode: &Opcode) -> PyResult<()> {
        let name = self.names[index as usize].clone();
        let without_arguments = matches!(opcode.following, ("PRECALL" | "CALL", 0));
        match chars(&name) {
            "locals" | "eval" | "exec" | "breakpoint" | "currentframe" | "_getframe" => refuse_inspection(&name),
            "vars" | "dir" if without_arguments => refuse_inspection(&name),
            _ => {
                let name = self.constant(name);
                self.emit(&[LoadGlobal(name)]);
                Ok(())
            }
        }
    }

    fn load_attribute(&mut self, index: u32) -> PyResult<()> {
        let name = &self.names[index as usize];
        if matches!(chars(name), "_getframe" | "currentframe") {
            return refuse_inspection(name);
        }
        self.push_name(index);
        self.apply("getattr", 2);
        Ok(())
    }

    fn binary_operator(&mut self, number: u32) {
        const NAMES: [&str; 13] = [
            "add", "and_", "floordiv", "lshift", "matmul", "mul", "mod", "or_", "pow", "rshift", "sub", "truediv",
            "xor",
        ];
        match NAMES.get(number as usize) {
            Some(name) => self.apply(&format!("operator.{name}"), 2),
            None => self.apply(&format!("operator.i{}", NAMES[number as usize - 13].trim_end_matches('_')), 2),
        }
    }

    fn comparison(&mut self, number: u32) {
        self.apply(&format!("operator.{}", ["lt", "le", "eq", "ne", "gt", "ge"][number as usize]), 2);
    }
}

fn refuse_inspection(name: &Obj<'_>) -> PyResult<()> {
    refuse(format!("it inspects frames with `{}`", chars(name)))
}
