//! Reads of a frame's stack and variables, labelled with the user's names for them.

use pyo3::intern;
use pyo3::prelude::*;

use super::Recorder;
use crate::guard::Access;
use crate::machine::LiveFrame;
use crate::object::{self, Obj, items, text};
use crate::prelude;

use super::admit::Tracking;

impl<'py> Recorder<'py> {
    pub(crate) fn read_stack(&mut self, frame: &mut LiveFrame<'py>) {
        let Some(inherited) =
            frame.inherited.as_mut().filter(|inherited| inherited.stack_untouched)
        else {
            return;
        };
        inherited.stack_untouched = false;
        // The roots of a call's first segment are its arguments alone.
        let (first, labels) = match self.start.head.0 {
            1 => (0, argument_names(&frame.stack)),
            _ => (inherited.first_root + frame.locals.len(), Vec::new()),
        };
        // The last root is the tuple of keyword names. It decides how the arguments are bound, so
        // it must be constant.
        let keywords = (self.start.head.0 == 1).then(|| frame.stack.len() - 1);
        for (index, value) in frame.stack.iter_mut().enumerate() {
            let access = Access::Root((first + index) as u32);
            let tracking =
                if Some(index) == keywords { Tracking::Constant } else { Tracking::Argument };
            let read = |this: &mut Self| this.read_as(access, tracking, |_, _| Some(value.clone()));
            *value = self.labelled(labels.get(index), read).expect("it is there");
        }
    }

    pub(crate) fn read_local(&mut self, frame: &mut LiveFrame<'py>, index: usize) {
        let Some(inherited) =
            frame.inherited.as_ref().filter(|inherited| inherited.untouched[index])
        else {
            return;
        };
        let access = Access::Root((inherited.first_root + index) as u32);
        let name = frame.code.locals.get(index).map(|name| name.bind(self.py));
        let value = self.labelled(name, |this| this.read(access));
        frame.store(index, value);
    }

    pub(crate) fn read_cell(&mut self, cell: &Obj<'py>, name: &Obj<'py>) -> Option<Obj<'py>> {
        if !self.is_outside(cell) {
            return object::cell_value(cell);
        }
        self.labelled(Some(name), |this| this.field(cell, intern!(this.py, "cell_contents")).ok())
    }

    pub(crate) fn read_global(&mut self, globals: &Obj<'py>, name: &Obj<'py>) -> Option<Obj<'py>> {
        self.labelled(Some(name), |this| this.item(globals, name))
    }

    pub(crate) fn read_builtin(
        &mut self,
        builtins: &Obj<'py>,
        name: &Obj<'py>,
    ) -> Option<Obj<'py>> {
        if !self.is_outside(builtins) {
            self.dict_of(&prelude::get(self.py, "builtins"));
        }
        self.read_global(builtins, name)
    }

    /// Labels the first read that `reading` adds with the user's name for it, for messages.
    fn labelled<T>(&mut self, name: Option<&Obj<'py>>, reading: impl FnOnce(&mut Self) -> T) -> T {
        let first = self.reads.values.len();
        let value = reading(self);
        if let Some(read) = self.reads.guards.reads.get_mut(first) {
            read.label = name.map(|name| name.clone().unbind());
        }
        value
    }
}

/// Labels for the callee and its arguments: parameter names where they are easy to find, and
/// otherwise `args[i]`.
fn argument_names<'py>(stack: &[Obj<'py>]) -> Vec<Obj<'py>> {
    let py = stack[0].py();
    let keywords = items(&stack[stack.len() - 1]);
    let is_method = stack[0].get_type().is(&prelude::known(py).method);
    let code = if is_method || object::is_function(&stack[0]) {
        stack[0].getattr("__code__").ok()
    } else {
        None
    };
    let parameter = |position: usize| {
        let code = code.as_ref()?;
        let position = position + usize::from(is_method);
        let declared = position < code.getattr("co_argcount").ok()?.extract().ok()?;
        if declared { code.getattr("co_varnames").ok()?.get_item(position).ok() } else { None }
    };
    let positional = (0..stack.len() - 2 - keywords.len())
        .map(|at| parameter(at).unwrap_or_else(|| text(py, &format!("args[{at}]"))));
    let callee = text(py, if code.is_some() { "function" } else { "self" });
    [callee]
        .into_iter()
        .chain(positional)
        .chain(keywords.iter().cloned())
        .chain([text(py, "keywords")])
        .collect()
}
