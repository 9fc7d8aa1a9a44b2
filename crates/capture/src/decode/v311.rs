//! The opcodes of CPython 3.11.

use pyo3::prelude::*;

use super::{Builder, Opcode, refuse};
use crate::code::Instruction::*;
use crate::object::{int, items, text};

pub(super) fn decode(out: &mut Builder<'_>, opcode: &Opcode) -> PyResult<()> {
    let (py, argument) = (out.py, opcode.argument);
    let (forward, backward) = (opcode.next + argument, opcode.next.saturating_sub(argument));
    match opcode.name {
        "NOP" | "RESUME" | "PRECALL" | "COPY_FREE_VARS" => {}
        "POP_TOP" => out.emit(&[Pop]),
        "PUSH_NULL" => out.push_known("NULL"),
        "COPY" => out.emit(&[Copy(argument)]),
        "SWAP" => out.emit(&[Swap(argument)]),
        "LOAD_CONST" => out.emit(&[Constant(argument)]),

        "LOAD_FAST" | "LOAD_CLOSURE" => out.emit(&[LoadLocal(argument)]),
        "STORE_FAST" => out.emit(&[StoreLocal(argument)]),
        "DELETE_FAST" => out.emit(&[DeleteLocal(argument)]),
        "MAKE_CELL" => out.emit(&[MakeCell(argument)]),
        "LOAD_DEREF" => out.emit(&[LoadCell(argument)]),
        "STORE_DEREF" => out.emit(&[StoreCell(argument)]),
        "DELETE_DEREF" => out.emit(&[DeleteCell(argument)]),
        "LOAD_GLOBAL" => {
            if argument & 1 != 0 {
                out.push_known("NULL");
            }
            out.load_global(argument >> 1, opcode)?;
        }
        "STORE_GLOBAL" => {
            out.emit(&[Globals, Swap(2)]);
            out.push_name(argument);
            out.emit(&[Swap(2)]);
            out.perform("dict.__setitem__", 3);
        }
        "DELETE_GLOBAL" => {
            out.emit(&[Globals]);
            out.push_name(argument);
            out.perform("delete_global", 2);
        }

        "LOAD_ATTR" => out.load_attribute(argument)?,
        "LOAD_METHOD" => {
            out.load_attribute(argument)?;
            out.push_known("NULL");
        }
        "STORE_ATTR" => {
            out.emit(&[Swap(2)]);
            out.push_name(argument);
            out.emit(&[Swap(2)]);
            out.perform("setattr", 3);
        }
        "DELETE_ATTR" => {
            out.push_name(argument);
            out.perform("delattr", 2);
        }
        "BINARY_SUBSCR" => out.apply("operator.getitem", 2),
        "STORE_SUBSCR" => {
            out.emit(&[Swap(2), Swap(3)]);
            out.perform("operator.setitem", 3);
        }
        "DELETE_SUBSCR" => out.perform("operator.delitem", 2),

        "UNARY_POSITIVE" => out.apply("operator.pos", 1),
        "UNARY_NEGATIVE" => out.apply("operator.neg", 1),
        "UNARY_INVERT" => out.apply("operator.invert", 1),
        "UNARY_NOT" => {
            out.apply("operator.truth", 1);
            out.apply("operator.not_", 1);
        }
        "BINARY_OP" => out.binary_operator(argument),
        "COMPARE_OP" => out.comparison(argument),
        "IS_OP" => out.apply(["operator.is_", "operator.is_not"][argument as usize], 2),
        "CONTAINS_OP" => {
            out.emit(&[Swap(2)]);
            out.apply("operator.contains", 2);
            out.apply("operator.truth", 1);
            if argument != 0 {
                out.apply("operator.not_", 1);
            }
        }

        "BUILD_TUPLE" => out.emit(&[Tuple(argument)]),
        "BUILD_LIST" => out.emit(&[List(argument)]),
        "BUILD_SET" => {
            out.emit(&[Tuple(argument)]);
            out.apply("set", 1);
        }
        "BUILD_MAP" => out.apply("build_dict", 2 * argument),
        "BUILD_CONST_KEY_MAP" => out.apply("build_dict_with_keys", argument + 1),
        "BUILD_SLICE" => out.apply("slice", argument),
        "BUILD_STRING" => out.apply("build_string", argument),
        "FORMAT_VALUE" => {
            if argument & 4 == 0 {
                out.push(text(py, ""));
            }
            if argument & 3 != 0 {
                out.emit(&[Swap(2)]);
                out.apply(["str", "repr", "ascii"][(argument & 3) as usize - 1], 1);
                out.emit(&[Swap(2)]);
            }
            out.apply("format", 2);
        }
        "LIST_APPEND" => out.add_to(argument, "list.append", 1),
        "LIST_EXTEND" => out.add_to(argument, "list.extend", 1),
        "SET_ADD" => out.add_to(argument, "set.add", 1),
        "SET_UPDATE" => out.add_to(argument, "set.update", 1),
        "MAP_ADD" => out.add_to(argument, "dict.__setitem__", 2),
        "DICT_UPDATE" => out.add_to(argument, "update_display", 1),
        "DICT_MERGE" => out.add_to(argument, "merge_keywords", 1),
        "LIST_TO_TUPLE" => out.apply("tuple", 1),
        "UNPACK_SEQUENCE" => out.unpack(argument),
        "UNPACK_EX" => {
            let (before, after) = (argument & 0xff, argument >> 8);
            out.push(int(py, before.into()));
            out.push(int(py, after.into()));
            out.apply("unpack_starred", 3);
            out.spread(before + 1 + after);
        }

        "JUMP_FORWARD" => out.jump(Jump(forward)),
        "JUMP_BACKWARD" | "JUMP_BACKWARD_NO_INTERRUPT" => out.jump(Jump(backward)),
        "POP_JUMP_FORWARD_IF_TRUE" => out.branch(true, forward),
        "POP_JUMP_FORWARD_IF_FALSE" => out.branch(false, forward),
        "POP_JUMP_BACKWARD_IF_TRUE" => out.branch(true, backward),
        "POP_JUMP_BACKWARD_IF_FALSE" => out.branch(false, backward),
        "POP_JUMP_FORWARD_IF_NONE" => out.branch_on_none(true, forward),
        "POP_JUMP_FORWARD_IF_NOT_NONE" => out.branch_on_none(false, forward),
        "POP_JUMP_BACKWARD_IF_NONE" => out.branch_on_none(true, backward),
        "POP_JUMP_BACKWARD_IF_NOT_NONE" => out.branch_on_none(false, backward),
        "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP" => {
            out.emit(&[Copy(1)]);
            out.branch(opcode.name == "JUMP_IF_TRUE_OR_POP", forward);
            out.emit(&[Pop]);
        }
        "GET_ITER" | "GET_YIELD_FROM_ITER" => out.apply("iter", 1),
        "FOR_ITER" => out.advance(forward),

        "KW_NAMES" => out.keywords = Some(argument),
        "CALL" => {
            let keywords = out.keywords.take().filter(|&names| !items(&out.constants[names as usize]).is_empty());
            out.emit(keywords.map(Constant).as_slice());
            out.emit(&[Call { count: argument, named: keywords.is_some() }]);
        }
        "CALL_FUNCTION_EX" => {
            let named = argument & 1 != 0;
            let swap = &[Swap(2)][..usize::from(named)];
            out.emit(swap);
            out.apply("tuple", 1);
            out.emit(swap);
            out.emit(&[CallSpread { named }]);
        }
        "MAKE_FUNCTION" => {
            out.emit(&[Globals]);
            out.push(int(py, argument.into()));
            out.apply("make_function", argument.count_ones() + 3);
        }
        "RETURN_VALUE" => out.emit(&[Return]),
        "RETURN_GENERATOR" => out.emit(&[MakeGenerator]),
        "YIELD_VALUE" => out.emit(&[Yield { delegating: opcode.following == ("RESUME", 2) }]),
        "SEND" => {
            out.emit(&[Copy(2), Swap(2)]);
            out.apply("delegate", 2);
            out.spread(2);
            out.emit(&[JumpIf(false, out.ahead(4)), Swap(2), Pop]);
            out.jump(Jump(forward));
        }

        "RAISE_VARARGS" if argument == 0 => {
            out.emit(&[LoadHandled]);
            out.apply("exception_to_reraise", 1);
            out.emit(&[Reraise]);
        }
        "RAISE_VARARGS" => {
            out.apply("exception_to_raise", argument);
            out.emit(&[Raise]);
        }
        "RERAISE" => out.emit(&[Reraise]),
        "PUSH_EXC_INFO" => out.emit(&[PushHandled]),
        "POP_EXCEPT" => out.emit(&[PopHandled]),
        "CHECK_EXC_MATCH" => {
            out.emit(&[Copy(2)]);
            out.apply("catches", 2);
        }
        "LOAD_ASSERTION_ERROR" => out.push_known("AssertionError"),
        "BEFORE_WITH" => {
            out.apply("enter_context", 1);
            out.spread(2);
        }
        "WITH_EXCEPT_START" => {
            out.emit(&[Copy(4), Copy(2)]);
            out.apply("exit_context", 2);
        }

        "IMPORT_NAME" => {
            out.push_name(argument);
            out.emit(&[Globals]);
            out.apply("import_name", 4);
        }
        "IMPORT_FROM" => {
            out.emit(&[Copy(1)]);
            out.push_name(argument);
            out.apply("import_from", 2);
        }
        "LOAD_BUILD_CLASS" => out.push_known("builtins.__build_class__"),

        "GET_LEN" | "MATCH_MAPPING" | "MATCH_SEQUENCE" => {
            out.emit(&[Copy(1)]);
            out.apply(&if opcode.name == "GET_LEN" { "len".into() } else { opcode.name.to_lowercase() }, 1);
        }
        "MATCH_KEYS" => {
            out.emit(&[Copy(2), Copy(2)]);
            out.apply("match_keys", 2);
        }
        "MATCH_CLASS" => {
            out.push(int(py, argument.into()));
            out.apply("match_class", 4);
        }
        name => return refuse(format!("it uses the instruction {name}")),
    }
    Ok(())
}
