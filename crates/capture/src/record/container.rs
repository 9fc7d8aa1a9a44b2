//! Records the methods of builtin containers.
//!
//! A table of rules says what each method inspects and whether it writes. Those parts are read and
//! guarded, and then the method runs natively. If it might run Python code, the prelude's stand-in
//! is interpreted instead, or the graph breaks.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyTuple, PyType};

use super::attribute::slot_owner;
use super::computed::slice_parts;
use super::operator::is_operator;
use super::update::UpdateTarget;
use super::{Flow, Outcome, RebuildCall, Recorder, Visibility};
use crate::guard::{self, Check};
use crate::kind::Kind;
use crate::object::{self, Arguments, Obj, boolean, id, int, items, none, text};
use crate::prelude;

/// What native code is about to do with a value and all that it holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Any operation that depends only on the values of the atoms inside.
    Text,
    /// Like `Text`, but also formatting, which calls methods such as `__repr__` on those atoms.
    Show,
    Compare,
    Hash,
}

/// What a method looks at in its container or in an argument.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    /// Which items it has.
    Items,
    /// Its items and their hashes.
    Hashes,
    /// The item under the first argument.
    Entry,
    /// All of it.
    All(Use),
    /// All of it, with no tracked scalars inside. If there are any, the stand-in runs, which avoids
    /// specialising them.
    Fixed,
    /// The items of an exact dictionary.
    Mapping,
}

/// What a method needs of its container, what it needs of each argument (the last entry covers any
/// further ones), and whether it writes.
type Rule = (Need, &'static [Need], bool);

fn rule(family: Kind, name: &str) -> Option<Rule> {
    use Kind::*;
    use Need::*;
    const INDEX: Need = All(Use::Text);
    const KEY: Need = All(Use::Hash);
    Some(match (family, name) {
        (_, "__repr__") => (All(Use::Show), &[Nothing], false),
        (_, "__hash__") => (All(Use::Text), &[Nothing], false),
        (List | Tuple | Dict, "__eq__" | "__ne__" | "__lt__" | "__le__" | "__gt__" | "__ge__") => {
            (Fixed, &[Fixed], false)
        }
        (List | Tuple, "__contains__" | "count" | "index") => (Fixed, &[Fixed], false),
        (_, "__iter__" | "__reversed__" | "__len__" | "copy" | "__copy__" | "__getnewargs__") => {
            (Items, &[Nothing], false)
        }
        (_, "clear" | "reverse" | "popleft") | (Dict, "popitem") | (Set, "pop") => {
            (Items, &[INDEX], true)
        }

        (List | Tuple | Deque, "__getitem__" | "__mul__" | "__rmul__") => (Items, &[INDEX], false),
        (List | Tuple | Deque, "__add__" | "__radd__") => (Items, &[Items], false),
        (List | Deque, "append") | (Deque, "appendleft") => (Nothing, &[Nothing], true),
        (List | Deque, "extend" | "__iadd__") | (Deque, "extendleft") => (Nothing, &[Items], true),
        (List | Deque, "__init__") => (Items, &[Items, INDEX], true),
        (
            List | Deque,
            "insert" | "pop" | "__setitem__" | "__delitem__" | "__imul__" | "rotate",
        ) => (Items, &[INDEX, Nothing], true),
        (List | Deque, "remove") => (Fixed, &[Fixed], true),
        (Deque, "__contains__" | "count" | "index" | "__eq__" | "__ne__") => {
            (All(Use::Compare), &[All(Use::Compare)], false)
        }

        (Dict, "__setitem__") => (Nothing, &[KEY, Nothing], true),
        (Dict, "__delitem__" | "pop" | "setdefault") => (Entry, &[KEY, Nothing], true),
        (Dict, "move_to_end") => (Items, &[KEY, INDEX], true),
        (Dict, "keys" | "values" | "items") => (Items, &[Nothing], false),
        (Dict, "update" | "__init__" | "__ior__") => (Items, &[Mapping], true),
        (Dict, "__or__" | "__ror__") => (Items, &[Mapping], false),

        (Set, "__contains__") => (Items, &[KEY], false),
        (Set, "add" | "discard") => (Nothing, &[KEY], true),
        (Set, "remove") => (Items, &[KEY], true),
        (Set, "__init__" | "__ior__" | "__iand__" | "__isub__" | "__ixor__") => {
            (Items, &[Hashes], true)
        }
        (Set, _) if !name.starts_with("__") || is_operator(name) => {
            (Items, &[Hashes], name.ends_with("update"))
        }
        (View, "__contains__") => (All(Use::Compare), &[All(Use::Compare)], false),
        (View, _) if name == "isdisjoint" || is_operator(name) => (Hashes, &[Hashes], false),
        _ => return None,
    })
}

impl Use {
    /// The special methods of a container that native code may call.
    fn special_methods(self) -> &'static [&'static str] {
        match self {
            Use::Text | Use::Show => &[
                "__repr__",
                "__str__",
                "__format__",
                "__iter__",
                "__getitem__",
                "__missing__",
                "__lt__",
                "__gt__",
            ],
            Use::Compare => &["__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"],
            Use::Hash => &["__hash__", "__eq__"],
        }
    }

    /// The special methods that native code may call on an atom whose class is written in Python.
    /// `__hash__` is left out, because Python requires a hash never to change.
    fn special_methods_of_atom(self) -> &'static [&'static str] {
        match self {
            Use::Show => &["__repr__", "__str__", "__format__"],
            Use::Compare => self.special_methods(),
            Use::Text | Use::Hash => &[],
        }
    }
}

pub(super) fn is_defaultdict(value: &Obj<'_>) -> bool {
    object::class_name(&object::native_base(&value.get_type())) == "defaultdict"
}

impl<'py> Recorder<'py> {
    /// Whether native code that puts a builtin container to this use runs no Python code of the
    /// container's own.
    fn is_native_for(&mut self, container: &Obj<'py>, purpose: Use) -> bool {
        let py = self.py;
        let class = container.get_type();
        // A `defaultdict` prints its factory, and calls it for a missing key.
        if matches!(purpose, Use::Text | Use::Show) && is_defaultdict(container) {
            let factory = self.field(container, intern!(py, "default_factory"));
            if !factory.is_ok_and(|factory| self.is_constant(&factory)) {
                return false;
            }
        }
        object::is_native(&class)
            || purpose
                .special_methods()
                .iter()
                .all(|name| self.is_native_slot(&class, &text(py, name)))
    }

    /// Like [`Self::is_native_for`], for the class of an atom, such as a subclass of `str`. The
    /// `enum` module's own methods are allowed, since they read no state.
    fn is_plain_for(&mut self, class: &Bound<'py, PyType>, purpose: Use) -> bool {
        let py = self.py;
        let is_of_enum = |method: Obj<'py>| method.getattr(intern!(py, "__module__"))?.eq("enum");
        object::is_native(class)
            || purpose.special_methods_of_atom().iter().map(|name| text(py, name)).all(|name| {
                self.is_native_slot(class, &name)
                    || self
                        .type_item(class, &name)
                        .is_some_and(|method| is_of_enum(method).unwrap_or(false))
            })
    }

    /// Whether `class` leaves this special method to native code.
    fn is_native_slot(&mut self, class: &Bound<'py, PyType>, name: &Obj<'py>) -> bool {
        self.type_item(class, name)
            .is_none_or(|method| method.is_none() || super::call::is_method_descriptor(&method))
    }

    /// Whether native code can iterate over `iterable` without running Python code. If so, its
    /// items have now been read and guarded.
    pub fn is_transparent(&mut self, iterable: &Obj<'py>) -> bool {
        match self.kind(iterable) {
            Kind::View | Kind::Iterator => !self.is_outside(iterable),
            Kind::Text => self.specialise(iterable).is_ok(),
            Kind::Value | Kind::Number => true,
            kind if kind.is_container()
                && self.is_native_slot(&iterable.get_type(), intern!(self.py, "__iter__")) =>
            {
                self.open(iterable);
                if kind == Kind::Set {
                    self.expose_order(iterable);
                }
                true
            }
            _ => false,
        }
    }

    fn is_transparent_in_any_order(&mut self, iterable: &Obj<'py>) -> bool {
        let obstacle = self.sharing.obstacle;
        let is_transparent = self.is_transparent(iterable);
        self.sharing.obstacle = obstacle;
        is_transparent
    }

    /// Whether native code can use `value` for `purpose` without running Python code. Collects the
    /// tracked scalars that it would meet.
    fn scan(
        &mut self,
        value: &Obj<'py>,
        purpose: Use,
        tracked_values: &mut Vec<Obj<'py>>,
        depth: usize,
    ) -> bool {
        let py = self.py;
        let class = value.get_type();
        let kind = self.kind(value);
        let parts = match kind {
            Kind::Number | Kind::Text | Kind::Value => {
                if purpose != Use::Hash {
                    self.expose_number(value);
                }
                if self.objects.known.contains_key(&id(value)) {
                    tracked_values.push(value.clone());
                }
                return true;
            }
            Kind::Unique => {
                if let (Use::Text | Use::Show, Ok(shown)) = (purpose, value.cast()) {
                    self.guard_class_field(shown, intern!(py, "__qualname__"));
                }
                return self.is_plain_for(&class, purpose);
            }
            Kind::Slice => slice_parts(value).and_then(|parts| object::tuple(py, &parts)),
            Kind::View if depth < 32 && !self.is_outside(value) => guard::members(value),
            _ if kind.is_container() && depth < 32 && self.is_native_for(value, purpose) => {
                self.open(value);
                guard::members(value)
            }
            _ => {
                let equality = self
                    .type_item(&class, intern!(py, "__eq__"))
                    .and_then(|method| slot_owner(&method));
                self.type_item(&class, intern!(py, "__hash__"));
                let by_identity = object::hashes_by_identity(&class)
                    && equality.is_some_and(|definer| definer.is(py.get_type::<PyAny>()));
                let is_fit = by_identity && matches!(purpose, Use::Compare | Use::Hash)
                    || kind == Kind::Tensor && purpose == Use::Hash;
                if is_fit {
                    self.distinguish(value);
                }
                return is_fit;
            }
        };
        let Ok(parts) = parts else { return false };
        let keys_use = if matches!(kind, Kind::Dict | Kind::Set) && purpose == Use::Compare {
            Use::Hash
        } else {
            purpose
        };
        items(&parts).iter().all(|part| {
            let stored = if kind == Kind::Dict { object::dict_item(value, part) } else { None };
            self.scan(part, keys_use, tracked_values, depth + 1)
                && stored
                    .is_none_or(|stored| self.scan(&stored, purpose, tracked_values, depth + 1))
        })
    }

    /// The tracked scalars in `values`, or `None` if using the values for `purpose` might run
    /// Python code that the recorder would not see.
    pub(super) fn tracked_in<'a>(
        &mut self,
        values: impl IntoIterator<Item = &'a Obj<'py>>,
        purpose: Use,
    ) -> Option<Vec<Obj<'py>>>
    where
        'py: 'a,
    {
        let mut tracked_values = Vec::new();
        values
            .into_iter()
            .all(|value| self.scan(value, purpose, &mut tracked_values, 0))
            .then_some(tracked_values)
    }

    /// Whether native code can use `values` for `purpose` without running Python code. If so,
    /// specialises the tracked scalars in them.
    pub fn specialise_for<'a>(
        &mut self,
        values: impl IntoIterator<Item = &'a Obj<'py>>,
        purpose: Use,
    ) -> Outcome<'py, bool>
    where
        'py: 'a,
    {
        let Some(tracked_values) = self.tracked_in(values, purpose) else { return Ok(false) };
        tracked_values.iter().try_for_each(|tracked| self.specialise(tracked))?;
        Ok(true)
    }

    fn meets(&mut self, value: &Obj<'py>, need: Need) -> Outcome<'py, bool> {
        Ok(match need {
            Need::Nothing | Need::Entry => true,
            Need::Items => self.is_transparent(value),
            Need::Hashes
                if self.kind(value) == Kind::Iterator
                    || !self.is_transparent_in_any_order(value) =>
            {
                false
            }
            Need::Hashes => self.specialise_for(
                items(&guard::members(value).unwrap_or_else(|_| none(self.py))),
                Use::Hash,
            )?,
            Need::All(purpose) => self.specialise_for([value], purpose)?,
            Need::Fixed => self
                .tracked_in([value], Use::Compare)
                .is_some_and(|tracked_values| tracked_values.is_empty()),
            Need::Mapping => {
                value.is_exact_instance_of::<PyDict>() && self.meets(value, Need::Hashes)?
            }
        })
    }

    /// Calls native code that only iterates over the argument at `position`, and perhaps hashes the
    /// items.
    pub(super) fn consume(
        &mut self,
        callee: &Obj<'py>,
        arguments: Arguments<'py>,
        position: usize,
        hashes: bool,
    ) -> Outcome<'py, Flow<'py>> {
        match arguments.positional.get(position) {
            Some(iterable)
                if !self.meets(iterable, if hashes { Need::Hashes } else { Need::Items })? =>
            {
                self.listed(callee, arguments, position)
            }
            _ => Ok(Flow::Value(arguments.pass_to(callee)?)),
        }
    }

    /// Collects the argument at `position` into a list in the interpreter, then retries the call.
    /// Breaks the graph if the argument is a list already.
    fn listed(
        &mut self,
        callee: &Obj<'py>,
        arguments: Arguments<'py>,
        position: usize,
    ) -> Outcome<'py, Flow<'py>> {
        if arguments.positional[position].is_exact_instance_of::<PyList>() {
            return Err(self.opaque_call(callee));
        }
        self.delegate(
            "with_listed",
            arguments.after(callee.clone()).after(int(self.py, position as i64)),
        )
    }

    pub(super) fn join(
        &mut self,
        join: &Obj<'py>,
        mut arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        if !self.is_transparent(&arguments.positional[1])
            || self.kind(&arguments.positional[1]) == Kind::Iterator
        {
            return self.listed(join, arguments, 1);
        }
        arguments.positional[1] = guard::members(&arguments.positional[1])?;
        self.textual(join, &arguments)
    }

    /// Whether a builtin container has items, with no guard on how many.
    pub fn has_items(&mut self, container: &Obj<'py>) -> bool {
        let has_items = guard::length(container) != Some(0);
        match self.unopened(container) {
            Some((read, original)) if original.is(container) => {
                let checks = &self.reads.guards.reads[read as usize].checks;
                if !checks.iter().any(|check| matches!(check, Check::NotEmpty | Check::Length(_))) {
                    self.require(read, if has_items { Check::NotEmpty } else { Check::Length(0) });
                }
            }
            _ => self.open(container),
        }
        has_items
    }

    /// Handles methods that need only part of their container, such as `d[key]` or `len(d)`, so
    /// that the rest is not guarded. `None` means that the general rule must be used.
    fn read_part(
        &mut self,
        method: &Obj<'py>,
        family: Kind,
        name: &str,
        arguments: &Arguments<'py>,
    ) -> Outcome<'py, Option<Obj<'py>>> {
        let py = self.py;
        let container = &arguments.positional[0];
        let makes_copy = matches!(name, "copy" | "__copy__" | "__or__" | "__ror__");
        if makes_copy && is_defaultdict(container) {
            self.field(container, intern!(py, "default_factory"))?;
        }
        Ok(match (family, name, &arguments.positional[1..]) {
            (Kind::Dict, "__getitem__" | "get" | "__contains__", [key, default @ ..])
                if default.len() <= usize::from(name == "get") =>
            {
                if let Some(item) = self.look_up_key(container, key) {
                    return Ok(Some(if name == "__contains__" { boolean(py, true) } else { item }));
                }
                if !self.specialise_for([key], Use::Hash)? {
                    return Err(self.opaque_call(method));
                }
                key.hash()?;
                match (self.item(container, key), name) {
                    (found, "__contains__") => Some(boolean(py, found.is_some())),
                    (None, "get") => Some(default.first().cloned().unwrap_or_else(|| none(py))),
                    (found, _) => found,
                }
            }
            (Kind::List, "__getitem__", [index])
                if self.kind(index) == Kind::Number && self.is_outside(container) =>
            {
                if let Some(item) = self.look_up_index(container, index) {
                    return Ok(Some(item));
                }
                self.specialise(index)?;
                index.extract().ok().and_then(|index| self.index(container, index))
            }
            (Kind::List, "__setitem__", _) if self.store_at_index(method, arguments)? => {
                Some(none(py))
            }
            (Kind::Set, "__contains__", [key])
                if self.unopened(container).is_some_and(|(_, original)| original.is(container))
                    && self.specialise_for([key], Use::Hash)? =>
            {
                self.read_call(method, arguments).ok()
            }
            // An unopened list has at most been appended to, so its length is the original length
            // plus the growth.
            (_, "__len__", []) => {
                match self
                    .unopened(container)
                    .filter(|(_, original)| original.is(container) || family == Kind::List)
                {
                    Some((read, original)) => {
                        let growth = guard::length(container)
                            .zip(guard::length(&original))
                            .map_or(0, |(now, then)| now - then);
                        match self.original_length(read, method, &original) {
                            Some(length) if growth > 0 => {
                                Some(self.arithmetic(
                                    "operator.add",
                                    &[&length, &int(py, growth as i64)],
                                )?)
                            }
                            length => length,
                        }
                    }
                    None => None,
                }
            }
            _ => None,
        })
    }

    /// Whether a method of a subclass of `dict` would call Python code of a further subclass.
    fn calls_overrides(
        &mut self,
        definer: &Bound<'py, PyType>,
        name: &str,
        container: &Obj<'py>,
    ) -> bool {
        let is_direct = matches!(
            name,
            "__setitem__"
                | "__delitem__"
                | "__iter__"
                | "__reversed__"
                | "keys"
                | "values"
                | "items"
                | "move_to_end"
                | "clear"
        );
        let slots = [intern!(self.py, "__setitem__"), intern!(self.py, "__getitem__")];
        !definer.is(self.py.get_type::<PyDict>())
            && (name == "__init__"
                || !is_direct
                    && slots.iter().any(|slot| !self.is_native_slot(&container.get_type(), slot)))
    }

    pub(super) fn call_container_method(
        &mut self,
        method: &Obj<'py>,
        definer: &Bound<'py, PyType>,
        family: Kind,
        name: &str,
        mut arguments: Arguments<'py>,
    ) -> Outcome<'py, Flow<'py>> {
        let container = arguments.positional[0].clone();
        if !container.get_type().is_subclass(definer)? {
            return self.stand_in(method, arguments);
        }
        match family {
            Kind::Iterator if name == "__iter__" || !self.is_outside(&container) => {
                return Ok(Flow::Value(arguments.pass_to(method)?));
            }
            Kind::Iterator | Kind::View if self.is_outside(&container) => {
                return Err(self.outside_iterator());
            }
            _ => {}
        }
        if let Some(value) = self.read_part(method, family, name, &arguments)? {
            return Ok(Flow::Value(value));
        }
        match (family, name) {
            // A set remembers where it was last popped, which no guard can see.
            (Kind::Set, "pop") if self.is_outside(&container) => {
                return Err(self.opaque_call(method));
            }
            (Kind::Set, "pop" | "__iter__") => self.expose_order(&container),
            (_, "__hash__") => self.expose_hash(&container),
            _ => {}
        }
        let is_hidden = family == Kind::Dict && self.calls_overrides(definer, name, &container);
        let Some((own, needs, writes)) = rule(family, name).filter(|_| !is_hidden) else {
            return self.stand_in(method, arguments);
        };
        let assigns_slice = name == "__setitem__"
            && arguments.positional.get(1).is_some_and(|key| self.kind(key) == Kind::Slice);
        let needs = if assigns_slice && family == Kind::List {
            &[Need::All(Use::Text), Need::Items]
        } else {
            needs
        };
        if own != Need::Items && !arguments.keywords.is_empty()
            || family != Kind::Dict
                && !self
                    .specialise_for(arguments.keywords.iter().map(|(_, value)| value), Use::Text)?
        {
            return self.stand_in(method, arguments);
        }
        for position in 1..arguments.positional.len() {
            let value = arguments.positional[position].clone();
            let need = needs[(position - 1).min(needs.len() - 1)];
            match (self.meets(&value, need)?, need) {
                (false, Need::Items | Need::Hashes) if !is_operator(name) || name == "__iadd__" => {
                    return self.listed(method, arguments, position);
                }
                (false, Need::Items | Need::Hashes)
                    if self.kind(&value) != family && family != Kind::View => {}
                (false, _) => return self.stand_in(method, arguments),
                // The write is replayed later, when the argument may have changed or been consumed.
                // So use the stand-in here, and a copy of the argument in the next arm.
                (true, Need::Fixed)
                    if writes
                        && self.is_outside(&container)
                        && self.kind(&value).is_container() =>
                {
                    return self.stand_in(method, arguments);
                }
                (true, Need::Items | Need::Hashes | Need::Mapping)
                    if writes && self.is_outside(&container) =>
                {
                    arguments.positional[position] = match self.kind(&value) {
                        Kind::Dict | Kind::Set if object::is_native(&value.get_type()) => {
                            value.call_method0("copy")?
                        }
                        _ => self.py.get_type::<PyTuple>().call1((&value,))?,
                    };
                }
                (true, _) => {}
            }
        }
        let key = arguments
            .positional
            .get(1)
            .filter(|_| family == Kind::Dict && matches!(own, Need::Nothing | Need::Entry))
            .cloned();
        match (own, &key) {
            (Need::Entry, Some(key)) => self.expose(&container, key),
            (Need::Items, _) => self.open(&container),
            _ if !self.meets(&container, own)? => return self.stand_in(method, arguments),
            _ => {}
        }
        if let (Some(key), "__setitem__") = (&key, name) {
            let write = RebuildCall { callee: method.clone(), arguments: arguments.clone() };
            if self.update_counter(UpdateTarget::Item { dict: &container, key }, write)? {
                return Ok(Flow::Value(none(self.py)));
            }
        }
        let replaced = key.as_ref().filter(|_| name == "__setitem__");
        let replaced = replaced.and_then(|key| self.existing_item(&container, key));
        Ok(Flow::Value(match name {
            _ if writes && self.before_write(&container, key.as_ref())? => {
                let key = key.as_ref().filter(|_| name == "__setitem__");
                let replacement = key.and_then(|key| self.replacement(&container, key));
                let set = container
                    .cast_exact::<PySet>()
                    .ok()
                    .filter(|_| matches!(name, "add" | "discard"));
                let length = set.map(|set| set.len());
                let result = self.effect(Visibility::Program, method, arguments)?;
                if let Some(effect) = self.writes.effects.last_mut() {
                    effect.field = replaced;
                    effect.replacement = replacement;
                    effect.is_idle = set.is_some_and(|set| Some(set.len()) == length);
                }
                result
            }
            "keys" | "values" | "items" => self.hold(method, arguments)?,
            _ => arguments.pass_to(method)?,
        }))
    }

    /// The dictionary behind a read-only view of one.
    pub(super) fn proxied(&mut self, proxy: &Obj<'py>) -> Outcome<'py, Obj<'py>> {
        let find = prelude::get(self.py, "proxied");
        let arguments = Arguments::of(&[proxy]);
        let dict = if self.is_outside(proxy) {
            self.read_call(&find, &arguments)?
        } else {
            arguments.pass_to(&find)?
        };
        if self.is_outside(&dict) {
            self.info_mut(&dict).read_only = true;
        }
        Ok(dict)
    }
}
